"""The mixin for optimum-habana's model classes. Importing it needs that package and a started runtime."""

from optimum_gen_hpu import runtime

runtime.current()

try:
    from optimum.habana.transformers.generation import GaudiGenerationMixin
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("optimum"):
        raise
    raise ImportError("HpuGenerationMixin needs optimum-habana: install the `optimum` extra.") from error

from optimum_gen_hpu.generation.mixin import StaticGenerationMixin  # noqa: E402


class HpuGenerationMixin(StaticGenerationMixin, GaudiGenerationMixin):
    """The static step, as a subclass of optimum-habana's mixin."""
