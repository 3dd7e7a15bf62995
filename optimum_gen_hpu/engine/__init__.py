"""Continuous batching: requests join and leave a running batch, each with its own settings."""
