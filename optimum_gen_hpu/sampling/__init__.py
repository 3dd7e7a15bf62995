"""Pure tensor functions with static shapes and no host reads.

Shapes: B rows, V vocabulary, L history columns. Scores are float32, and per-row parameters are [B, 1].
"""
