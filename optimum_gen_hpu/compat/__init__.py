"""All that exists only for transformers 4.55, or to correct optimum-habana."""
