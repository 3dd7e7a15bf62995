"""Changes a checkpoint's config before its model is built, as to stretch its rope."""

from collections.abc import Mapping
from typing import Any

from transformers import PretrainedConfig

# transformers 5 has all three under the first, and 4 has the last two. Model cards give either form.
_ROPE, _SCALING, _THETA = "rope_parameters", "rope_scaling", "rope_theta"


def overridden(config: PretrainedConfig, changes: Mapping[str, Any]) -> PretrainedConfig:
    """A new config, so that its class checks the values. Raises ValueError for a setting that it lacks."""
    return type(config).from_dict(_merged(config.to_dict(), changes))


def _merged(stated: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(stated)
    for name, value in changes.items():
        if name in (_ROPE, _SCALING, _THETA) and stated.keys() & {_ROPE, _SCALING}:
            merged |= _with_rope(merged, {_THETA: value} if name == _THETA else value)
        elif name not in stated:
            advice = '; the language model\'s are under "text_config"' if "text_config" in stated else ""
            raise ValueError(f"the config has no setting {name!r}{advice}")
        elif (
            isinstance(value, Mapping) and isinstance(stated[name], Mapping) and "model_type" in stated[name]
        ):
            merged[name] = _merged(stated[name], value)
        else:
            merged[name] = value
    return merged


def _with_rope(stated: Mapping[str, Any], changes: object) -> dict[str, Any]:
    if not isinstance(changes, Mapping):
        raise ValueError('the rope\'s settings must be an object, such as {"rope_type": "yarn", "factor": 4}')
    if not isinstance(changes.get(_THETA, 1), int | float):
        raise ValueError(f"{_THETA} must be a number")
    name = _ROPE if _ROPE in stated else _SCALING
    rope = dict(stated[name] or {})
    layers = [kind for kind, each in rope.items() if isinstance(each, Mapping)]
    if layers and not changes.keys() <= set(layers):
        raise ValueError(f"this model's {_ROPE} are set for each of {', '.join(layers)}")
    rope |= {key: rope[key] | value if key in layers else value for key, value in changes.items()}
    if kind := changes.get("rope_type") or changes.get("type"):
        rope |= {"rope_type": kind, **({"type": kind} if "type" in rope else {})}
    if name == _ROPE:
        return {name: rope}
    return {_THETA: rope.pop(_THETA, stated.get(_THETA)), name: rope or None}
