"""How a model writes reasoning and tool calls.

`derivation` renders the model's chat template to get a `Format`. `grammar` and `reading` both follow from
that one description, so they cannot disagree.
"""
