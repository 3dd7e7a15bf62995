"""Tiny checkpoints with prediction heads, saved as the published ones are, and what transformers drafts."""

import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from . import oracle

_LINEAR_FIRST = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_DENSE_FIRST = {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}
# For each family: what its tiny config needs.
FAMILIES = {
    "deepseek_v3": {},
    "deepseek_v32": _DENSE_FIRST,
    "glm4_moe": {"num_hidden_layers": 2},
    "glm4_moe_lite": _DENSE_FIRST,
    "qwen3_next": _LINEAR_FIRST,
    "qwen3_5_text": _LINEAR_FIRST,
    "qwen3_5_moe_text": _LINEAR_FIRST,
    "mellum": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "mlp_layer_types": ["sparse", "sparse"],
        "sliding_window": 6,
        "num_nextn_predict_layers": 1,
    },
}
_AS_A_LAYER = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
_BY_NAME = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
_RESIDUALS = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")


def checkpoint(stock, family, is_right=False, **changes):
    """The folder of a tiny model with a random head, or with one that `is_right` about every token."""
    base = stock.tiny(family, **FAMILIES.get(family, _DENSE_FIRST) | changes)
    question = base, is_right, Path(__file__).read_text("utf-8")
    return stock._answers.files(f"{family}-head", question, lambda path: _save(base, path, is_right))


def _save(base, path, is_right):
    """The head's layer has the tensors of the model's last, with other values."""
    shutil.copytree(base, path, dirs_exist_ok=True)
    config = json.loads(Path(path, "config.json").read_text("utf-8"))
    layers, size = config["num_hidden_layers"], config["hidden_size"]
    tensors = load_file(Path(base, "model.safetensors"))
    generator = torch.Generator().manual_seed(0)

    def shuffled(tensor):
        return tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].view_as(tensor)

    is_a_layer = config["model_type"].startswith(("deepseek", "glm"))
    own = f"model.layers.{layers}." if is_a_layer else "mtp."
    block = own if is_a_layer else "mtp.layers.0."
    last = f"model.layers.{layers - 1}."
    tensors |= {
        block + key.removeprefix(last): shuffled(each) for key, each in tensors.items() if last in key
    }
    projection, *norms = (f"{own}{name}.weight" for name in (_AS_A_LAYER if is_a_layer else _BY_NAME))
    final_norm = tensors["model.norm.weight"]
    tensors[projection] = torch.randn(size, 2 * size, generator=generator) * size**-0.5
    tensors |= {name: shuffled(final_norm) for name in norms}
    if is_a_layer:  # the published ones repeat these
        tensors[f"{own}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{own}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    if is_right:  # no layer adds anything, so a token follows from the one before it, for the head too
        tensors |= {key: each * 0 for key, each in tensors.items() if key.endswith(_RESIDUALS)}
        tensors[projection] = torch.eye(size, 2 * size)
        tensors[norms[0]] = torch.full_like(final_norm, 0.5)
        tensors[norms[2]] = final_norm.clone()
    save_file(tensors, Path(path, "model.safetensors"), {"format": "pt"})


def save_with_tower(text_path, folder, tower):
    """For the oracle's process: the same language model and head, inside Qwen3.5's whole model."""
    text = oracle.load(text_path)
    config = transformers.AutoConfig.for_model("qwen3_5_moe", text_config=text.config.to_dict(), **tower)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.get_decoder().load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder, save_original_format=False)
    head = {
        key: each for key, each in load_file(Path(text_path, "model.safetensors")).items() if "mtp." in key
    }
    assert "mtp.layers.0.mlp.experts.0.up_proj.weight" in head
    save_file(load_file(folder / "model.safetensors") | head, folder / "both", {"format": "pt"})
    (folder / "both").replace(folder / "model.safetensors")


def in_fp8(path, folder):
    """A copy as DeepSeek's is published: a scale for each tile of a projection, and `eh_proj` left wide."""
    shutil.copytree(path, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    for key, weight in list(tensors.items()):
        if key.endswith("_proj.weight") and "eh_proj" not in key:
            tiles = weight.view(len(weight) // 8, 8, -1, 8)
            scales = tiles.abs().amax((1, 3), keepdim=True).clamp(min=1e-6) / 448
            tensors[key] = (tiles / scales).view_as(weight).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text("utf-8"))
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    return folder


def _with_known_head(path):
    """transformers looks for a head only at the published models' depth, and is not told of Qwen's."""
    model = oracle.load(path)
    config = model.config
    model._keys_to_ignore_on_load_unexpected = [rf"layers\.{config.num_hidden_layers}\.", "^mtp"]
    config.num_mtp_layers = 1
    attention = "indexed_attention" if hasattr(config, "index_topk") else "full_attention"
    for kinds, kind in (("layer_types", attention), ("mlp_layer_types", "sparse")):
        if hasattr(config, kinds) and not getattr(config, f"mtp_{kinds}", None):
            setattr(config, f"mtp_{kinds}", [kind])
    return model


def stock_logits(path, texts):
    """For the oracle's process. For each text, line n has the head's logits for the token after token n."""
    from transformers.modeling_layers import MtpModel

    model = _with_known_head(path)
    head = MtpModel.from_pretrained(model).eval()
    found = []
    for text in texts:
        ids = torch.tensor([text])
        with torch.no_grad():
            hidden = model(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
            positions = torch.arange(1, len(text))[None]
            states = head.forward_layer(0, hidden, positions, None, ids[:, 1:])
            found.append(torch.nn.functional.pad(head.shared_head(states)[0], (0, 0, 1, 0)))
    return found


def stock_drafts(path, prompt, new_tokens):
    """For the oracle's process: the drafts of `generate(use_mtp=True)`, by the position that they follow."""
    from transformers.generation.candidate_generator import MTPCandidateGenerator

    own, drafts = MTPCandidateGenerator.get_candidates, {}

    def get_candidates(self, input_ids, *args, **kwargs):
        candidates, logits = own(self, input_ids, *args, **kwargs)
        if logits is not None:
            drafts[input_ids.shape[1] - 1] = int(candidates[0, -1])
        return candidates, logits

    with mock.patch.object(MTPCandidateGenerator, "get_candidates", get_candidates):
        _with_known_head(path).generate(torch.tensor([prompt]), use_mtp=True, max_new_tokens=new_tokens)
    return drafts


@contextlib.contextmanager
def watching_drafts():
    """Yields a list. Each draft adds its sequence's tokens, the position before it, its logits and itself."""
    from optimum_gen_hpu.execution.drafts.prediction_head import HeadDrafts

    own, seen = HeadDrafts.propose, []

    def propose(self, proposal, launch):
        judged = own(self, proposal, launch)
        runner, rows = self._runner, proposal.step.rows
        if any(judged):
            slots = torch.tensor([row.slot for row in rows], device=runner.runtime.device)
            progress = runner.state.progress(slots)
            tables = progress.active, progress.position, runner.state.drafts(slots, 1)
            logits = runner.logits_buffer(proposal.sampling.rows).cpu().tolist()
            for row, (active, position, draft), line in zip(rows, torch.cat(tables, 1).tolist(), logits):  # noqa: B905
                if active:
                    seen.append((proposal.known_tokens[row.slot], position, line, draft))
        return judged

    with mock.patch.object(HeadDrafts, "propose", propose):
        yield seen


def assert_drafts_as_stock(seen, path, stock, at_least, is_rounded=False):
    """Logits of another position or text would be about 1.4 of their spread away."""
    seen = [each for each in seen if each[1] < len(each[0])]  # the host never read an aborted row's last
    assert len(seen) >= at_least
    texts = list({tuple(tokens) for tokens, *_ in seen})
    expected = dict(zip(texts, stock.run(stock_logits, path, texts), strict=True))
    wanted = np.array([expected[tuple(tokens)][position].tolist() for tokens, position, *_ in seen])
    errors = (np.array([logits for _, _, logits, _ in seen]) - wanted).std(1) / wanted.std(1)
    assert np.median(errors) < 0.35 if is_rounded else errors.max() < 2e-4
