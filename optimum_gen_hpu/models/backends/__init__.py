"""A backend runs one kind of model on our cache. `select` finds the one that agrees with the model."""
