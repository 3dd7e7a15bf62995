"""How models write reasoning and tool calls: each format's prompt, grammar and parser."""
