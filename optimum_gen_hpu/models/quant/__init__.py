"""FP8 and 4-bit weights: on the host, on the device, and in a model's own modules."""
