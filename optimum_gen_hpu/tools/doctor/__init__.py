"""Finds what is installed, and runs the probes in a process that may crash."""
