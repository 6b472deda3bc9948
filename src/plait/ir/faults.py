"""What a call's data can do wrong. Stored programs name it, so it is apart from the ops."""

# The index by which `checked_divisor` fails. Every backend holds it exactly.
ZERO_DIVISOR = 2**23 + 1


class IndexOutOfRange(Exception):
    """Raised without context: whoever ran the op knows the node, and so what to tell the user."""

    def __init__(self, index: int, size: int) -> None:
        if (index, size) == (ZERO_DIVISOR, 1):
            super().__init__("an integer is divided by zero")
        else:
            super().__init__(f"index {index} is out of range for an axis of size {size}")
