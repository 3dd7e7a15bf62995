"""What the tools share in reporting a mistake."""


class UsageError(ValueError):
    """Flags that parse but cannot be honoured."""


def first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]
