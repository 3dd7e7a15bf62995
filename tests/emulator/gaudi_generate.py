"""Runs optimum-habana's own generate loop on the emulator and prints the tokens as JSON.

It needs a process of its own, because `adapt_transformers_to_gaudi` cannot be undone.
"""

import json
import sys
from pathlib import Path

import torch

from optimum_gen_hpu import emulator


def run(directory, inputs, options, disable_tensor_cache):
    from habana_frameworks.torch.hpu import wrap_in_hpu_graph
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")
    wrap_in_hpu_graph(model, disable_tensor_cache=disable_tensor_cache)
    inputs = {name: torch.tensor(values) for name, values in inputs.items()}
    tokens = []
    with emulator.strict():
        for _ in range(2):
            before = emulator.counters()
            tokens.append(model.generate(**inputs, **options, hpu_graphs=True, lazy_mode=True).tolist())
    warm = emulator.counters() - before
    return {
        "class": type(model).__name__,
        "tokens": tokens,
        "captures": warm.captures,
        "replays": warm.replays,
    }


def main():
    emulator.install()
    from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

    adapt_transformers_to_gaudi()
    results = [run(**case) for case in json.loads(Path(sys.argv[1]).read_text())]
    torchvision = sys.modules.get("torchvision")
    print(
        json.dumps({"results": results, "fake_torchvision": bool(torchvision and not torchvision.__spec__)})
    )


if __name__ == "__main__":
    main()
