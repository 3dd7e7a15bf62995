"""Structured output, on llguidance: from a schema or a grammar to the tokens that may come next."""
