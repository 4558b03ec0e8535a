"""The kinds of place that hold Python state, and the way to each."""

import dataclasses

# The same numbers as in the engine's places.h.
DICT, SEQUENCE, CELL, CONTEXT_VAR, SLOT, ATTRIBUTES, OBJECT, BUFFER, CACHE = range(9)

_REGISTRIES = frozenset({"_modules", "_parameters", "_buffers"})


@dataclasses.dataclass(frozen=True, slots=True)
class Path:
    """How a value was reached, for messages."""

    parent: "Path | None"
    key: str | int
    module: str = ""

    def keys(self) -> list[str | int]:
        own = [] if self.key in _REGISTRIES else [self.key]
        return own if self.parent is None else self.parent.keys() + own

    def words(self) -> list[str]:
        return [key for key in self.keys() if isinstance(key, str) and key]
