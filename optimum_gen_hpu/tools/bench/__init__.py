"""Measures this package against its peers, each in a process of its own."""
