"""Runs a file of prompts through the engine, so that a killed run can be resumed."""
