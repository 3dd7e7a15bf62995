"""A card whose tensors have shapes and no values. It notes the work that they would take."""
