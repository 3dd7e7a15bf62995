"""Ops and recorded graphs as data, and what they cost."""
