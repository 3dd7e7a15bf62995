"""Loads models and prompts as optimum-habana's run_generation.py does, and times `generate()` on them."""
