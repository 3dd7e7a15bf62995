"""`generate()`: transformers' arguments in, transformers' results out, the static step in between."""
