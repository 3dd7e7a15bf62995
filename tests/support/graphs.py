"""What an engine has captured."""

from optimum_gen_hpu.execution.passes import PrefillKind


def step_shapes(engine):
    return [kind for kind in _kinds(engine) if not isinstance(kind, PrefillKind)]


def prefill_shapes(engine):
    return [kind.shape for kind in _kinds(engine) if isinstance(kind, PrefillKind)]


def _kinds(engine):
    return [key.kind[0] for key in engine._core.runner.graphs._graphs]
