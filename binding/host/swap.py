"""Changing the host's state for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def swapped(table: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    """Set an entry, such as one of `vars(module)`, and then put back what was there."""
    previous = table.get(key, _ABSENT)
    table[key] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            del table[key]
        else:
            table[key] = previous
