"""Multi-turn calls: the cache that a call returns, and what a later call reuses of it."""
