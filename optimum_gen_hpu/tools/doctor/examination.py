"""The part of the doctor that touches the device."""

from typing import Any

import optimum_gen_hpu

from .findings import ProbeOutcome


class Examination:
    def __init__(self, device: str, mode: str, recipe_cache: str | None = None) -> None:
        self._runtime = optimum_gen_hpu.init(device, mode=mode, recipe_cache=recipe_cache)
        # These import the bridge, which `init` has only now chosen.
        from .probes import PROBES, generate_probes, sampler_probes
        from .probes.probe import probes_in

        self._probes = {probe.name: probe for probe in [*PROBES, *probes_in(sampler_probes, generate_probes)]}

    def describe_runtime(self) -> dict[str, Any]:
        from .probes.graph_probes import wrapper_options

        runtime = self._runtime
        return {
            "device": runtime.device_name,
            "emulated": runtime.emulated,
            "mode": runtime.mode,
            "graph_options": wrapper_options() if runtime.mode == "lazy" else None,
        }

    def list_probes(self) -> list[ProbeOutcome]:
        outcomes = []
        for probe in self._probes.values():
            detail = probe.why_skipped(self._runtime)
            status = "pending" if detail is None else "skipped"
            outcomes.append(ProbeOutcome(probe.name, probe.assumption, probe.workaround, status, detail))
        return outcomes

    def failure_of(self, name: str) -> str | None:
        return self._probes[name].failure(self._runtime)
