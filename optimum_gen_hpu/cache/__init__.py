"""The KV cache: block accounting without tensors, the storage, and attention over it."""
