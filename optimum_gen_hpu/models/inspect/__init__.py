"""Finds out what a model is, what a user's code in it needs, and when it has changed."""
