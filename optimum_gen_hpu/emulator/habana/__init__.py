"""The `habana_frameworks` package as its users see it: graphs, the compile back end and metrics."""
