"""All model knowledge: how to run a model's forward pass on our cache, with static shapes."""
