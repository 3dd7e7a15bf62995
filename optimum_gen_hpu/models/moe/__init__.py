"""Mixtures of experts with static shapes: where a model keeps them, and the forms in which they can run."""
