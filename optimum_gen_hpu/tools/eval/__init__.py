"""The back end for lm-evaluation-harness, which `optimum_gen_hpu.evaluation` exports."""
