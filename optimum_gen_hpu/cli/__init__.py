"""The `optimum-gen-hpu` command. Nothing here imports torch until a model is loaded."""
