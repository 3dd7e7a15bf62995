"""`python -m` this to load a model and print the process's resident bytes: the peak, and what stays."""

import json
import re
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file


def save_llama(folder, **sizes):
    """In bfloat16, with a file for each layer. Returns its bytes."""
    config = transformers.LlamaConfig(**sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        layouts = transformers.LlamaForCausalLM(config).state_dict()
    files = {key: "".join(re.findall(r"\d+", key)) + "-part.safetensors" for key in layouts}
    for file in set(files.values()):
        shapes = {key: layout.shape for key, layout in layouts.items() if files[key] == file}
        save_file(
            {key: torch.full(shape, 0.01, dtype=torch.bfloat16) for key, shape in shapes.items()},
            folder / file,
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return 2 * sum(layout.numel() for layout in layouts.values())


def _resident(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _measure(folder, options):
    import optimum_gen_hpu

    optimum_gen_hpu.init("cpu")
    load_model = optimum_gen_hpu.load_model
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig(hidden_size=32, num_hidden_layers=0)
    )  # its imports
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    model = load_model(folder, **options)
    held = sum(weight.nbytes for weight in model.parameters())
    print(json.dumps({"peak": _resident("VmHWM") - before, "held": held}))


if __name__ == "__main__":
    _measure(sys.argv[1], json.loads(sys.argv[2]))
