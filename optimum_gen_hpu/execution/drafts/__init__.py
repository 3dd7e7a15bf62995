"""Speculation: who proposes drafts, and how many a step should check."""
