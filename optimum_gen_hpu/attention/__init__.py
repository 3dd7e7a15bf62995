"""How a forward pass writes the KV cache and attends to it.

- `access`: `CacheAccess`, the base class. It stores a pass's new keys and values.
- `dense`: each row's context side by side, for first chunks, dense steps and a model's own attention.
- `tiled`: tiles of keys, for the later chunks of a prompt.
- `paged`: lists of all rows' blocks, for the steps of a paged cache. A shared block is read once.
- `beams`: the beams of a prompt as a tree in one row.
- `functions`: masks, scores and softmax, as pure tensor functions that the kinds share.

A new kind of attention is a subclass of `CacheAccess` in a file of its own. `execution` chooses the kind for
each pass.
"""
