"""The KV cache: block accounting without tensors, the tensors themselves, and recurrent states."""
