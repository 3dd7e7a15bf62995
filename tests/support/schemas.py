"""Random JSON schemas, of the keywords that applications use, and two that llguidance cannot bear."""

_LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0, "maximum": 100},
    {"type": "number", "minimum": 0, "maximum": 1},
    {"type": "string", "maxLength": 4},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": r"^[A-C]\d{2}$"},
    {"type": "string", "format": "date"},
    {"enum": ["é", 'a"b', "日本", 7, None]},
    {"const": "</tool_call>"},
    {"type": ["integer", "null"], "minimum": 0, "maximum": 9},
    {"$ref": "#/$defs/tree"},
]
_TREE = {
    "type": "object",
    "properties": {"t": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}},
    "additionalProperties": False,
}
# Its message about this one is cut in the middle of a character.
PANICS = {"type": "object", "required": "é" * 60}
# Each level holds two copies of the next.
_DOUBLING = {
    f"a{n}": {"type": "array", "prefixItems": [{"type": "array", "$ref": f"#/$defs/a{n + 1}"}] * 2}
    for n in range(40)
}
MEMORY_HOG = {"$ref": "#/$defs/a0", "$defs": _DOUBLING | {"a40": {"const": ["x" * 10_000]}}}


def random_schema(rng):
    """Of an object."""
    return {**_object(rng, depth=2), "$defs": {"tree": _TREE}}


def _object(rng, depth):
    properties = {
        name: _value(rng, depth - 1) for name in rng.sample(["a", "b", "é", "x y"], rng.randint(1, 3))
    }
    required = [name for name in properties if rng.random() < 0.8]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _value(rng, depth):
    kind = rng.choice(["leaf", "leaf", "array", "object", "any of"]) if depth else "leaf"
    if kind == "array":
        return {
            "type": "array",
            "items": _value(rng, depth - 1),
            "minItems": rng.randint(0, 1),
            "maxItems": 2,
        }
    if kind == "any of":
        return {"anyOf": [_value(rng, depth - 1), _value(rng, depth - 1)]}
    return _object(rng, depth) if kind == "object" else rng.choice(_LEAVES)
