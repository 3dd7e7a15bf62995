"""Hooks with which a test looks at our own passes. A user's recording hook would get transformers' shapes."""


class spy:
    """Wraps a hook, which then counts as part of a published model."""

    __module__ = "transformers_modules.spy"

    def __init__(self, hook):
        self._hook = hook

    def __call__(self, *args, **kwargs):
        return self._hook(*args, **kwargs)
