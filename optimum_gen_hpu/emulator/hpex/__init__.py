"""Intel's fused kernels."""
