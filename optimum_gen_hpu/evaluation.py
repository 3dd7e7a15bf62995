"""A back end for lm-evaluation-harness. Importing this registers it there as `optimum-gen-hpu`."""

try:
    from optimum_gen_hpu.tools.eval.backend import EngineLM
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "lm_eval":
        raise
    raise ImportError("Evaluation needs lm-eval: install the `eval` extra.") from error

__all__ = ["EngineLM"]
