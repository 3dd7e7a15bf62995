"""How a forward pass reads and writes the cache: dense rows, lists of blocks, and beams."""
