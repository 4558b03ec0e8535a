"""The numbers and pointers in a call's state, any of which may be an extension's handle."""

import struct
from collections.abc import Iterator

from .path import Path

# No memory lies below the first.
_ADDRESSES = range(1 << 16, 1 << 64)


class Words:
    def __init__(self) -> None:
        self._found: list[tuple[int | bytes, Path]] = []
        self.harmless: set[int] = set()

    def add(self, value: object, path: Path) -> None:
        """Pass over what is neither such a number nor the bytes of a buffer."""
        if type(value) is bytes or (type(value) is int and value in _ADDRESSES):
            self._found.append((value, path))

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Each with the name of its place."""
        for value, path in self._found:
            name = ".".join(path.words())
            words = [value] if isinstance(value, int) else _words_in(value)
            yield from ((it, name) for it in words if it in _ADDRESSES and it not in self.harmless)


def _words_in(data: bytes) -> list[int]:
    return list(struct.unpack_from(f"{len(data) // struct.calcsize('P')}P", data))
