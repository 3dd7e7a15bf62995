"""LoRA for each row of a pass: the weights on the device, and the two places that they come from."""
