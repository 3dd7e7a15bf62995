"""Loads a checkpoint one weight at a time: each is cut to the rank's share, quantized and uploaded."""
