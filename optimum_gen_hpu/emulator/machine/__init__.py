"""The state of the emulated card and of the calling thread."""
