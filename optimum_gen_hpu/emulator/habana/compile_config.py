"""The process-wide settings of `hpu_backend`: the bridge's `dynamo.compile_backend.config`."""

import sys

from .switches import variable_is_on

_CONFIG_MODULE = "habana_frameworks.torch.dynamo.compile_backend.config"

# The settings of the bridge's 1.19 release, and one that later releases add.
_ON = """
    enable_allreduce_graph_split inference keep_input_mutations reassign_copy_ reassign_full_copy
    reinplace_add remove_unnecessary_clones use_boxed_input use_compiled_recipes use_cpp_partitioner
    use_eager_fallback use_inplace_allreduce use_inplace_index_copy
"""
_OFF = "discard_frozen_params enable_flex_attention enable_sfg force_static_compile use_graph_freezing"
DEFAULTS: dict[str, bool | str] = {
    **dict.fromkeys(_ON.split(), True),
    **dict.fromkeys(_OFF.split(), False),
    "decomposition_mode": "habana",
}


class ConfigurationFlags:
    """The module's attributes, by subscript."""

    def __getitem__(self, name: str) -> bool | str:
        return getattr(sys.modules[_CONFIG_MODULE], name)

    def __setitem__(self, name: str, value: bool | str) -> None:
        setattr(sys.modules[_CONFIG_MODULE], name, value)


configuration_flags = ConfigurationFlags()


def forces_static_shapes() -> bool:
    return bool(configuration_flags["force_static_compile"]) or variable_is_on("PT_HPU_FORCE_STATIC_COMPILE")
