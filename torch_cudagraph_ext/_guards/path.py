"""The way from a call's target to a piece of its state."""

import dataclasses

REGISTRIES = frozenset({"_modules", "_parameters", "_buffers"})


@dataclasses.dataclass(frozen=True, slots=True)
class Path:
    """How a value was reached, for messages."""

    parent: "Path | None"
    key: str | int
    module: str = ""

    def keys(self) -> list[str | int]:
        own = [] if self.key in REGISTRIES else [self.key]
        return own if self.parent is None else self.parent.keys() + own

    def words(self) -> list[str]:
        return [key for key in self.keys() if isinstance(key, str) and key]
