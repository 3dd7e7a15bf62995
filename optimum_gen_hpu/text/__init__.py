"""Between text and token ids. No tensors."""
