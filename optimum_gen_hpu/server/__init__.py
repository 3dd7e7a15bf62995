"""The OpenAI-compatible server, which docs/server.md describes."""
