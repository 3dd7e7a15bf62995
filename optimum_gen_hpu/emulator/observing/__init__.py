"""Sees each tensor op, checks it, counts it and records it."""
