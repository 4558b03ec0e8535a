"""What the calls of one target have shown about the code that they run."""

import pickle
import sys
import weakref
from collections.abc import Iterable
from types import CodeType
from typing import Any

from . import _code

ReasonFields = tuple[str, str, str, str]
Namespace = dict[str, Any]

_WATCHED_LIBRARIES = ("torch.nn.", "torch.optim.", "torch.backends.mha")
_DDP_SAMPLE_RATE = 100


class Knowledge:
    """The code that has run, and from that the names by which a call can reach state."""

    def __init__(self) -> None:
        self.code: dict[int, tuple[CodeType, Namespace]] = {}
        self.names: frozenset[str] = frozenset({"forward", "__call__"})
        self.globals: dict[int, tuple[Namespace, frozenset[str]]] = {}
        self.imports: frozenset[str] = frozenset()
        self.user_names: frozenset[str] = frozenset()
        self.wide_types: frozenset[type] = frozenset()
        """Types whose attributes some code reads by computed names, so that all of them count."""
        self.compiled = False
        self.follows = 0
        self.generators: list[Any] = []
        """NumPy's that the state holds. No hook sees a draw, so their states are compared."""
        self.distributed: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, found: Iterable[tuple[CodeType, Namespace]]) -> bool:
        """Return whether any of the code is new. Threads may read while another adds."""
        fresh = {id(code): (code, scope) for code, scope in found if id(code) not in self.code}
        names, user_names, imports = set(self.names), set(self.user_names), set(self.imports)
        namespaces = dict(self.globals)
        for code, scope in fresh.values():
            module = scope.get("__name__")
            if code.co_filename.startswith(_code.OWN_FOLDER):
                continue
            text = _code.read(code)
            names |= text.names
            if not _code.is_library(module):
                user_names |= text.names
                imports |= text.imports
                used = text.globals
            elif str(module).startswith(_WATCHED_LIBRARIES):
                used = frozenset((code.co_name, *code.co_names))
            else:
                continue
            namespaces[id(scope)] = scope, used | namespaces.get(id(scope), (scope, used))[1]
        self.code = {**self.code, **fresh}
        self.names, self.user_names = frozenset(names), frozenset(user_names)
        self.globals, self.imports = namespaces, frozenset(imports)
        return bool(fresh)

    def widen(self, found: Iterable[tuple[CodeType, type]]) -> bool:
        """Return whether any of the types that code with computed names was given is new."""
        wide = self.wide_types.union(cls for code, cls in found if _code.read(code).computes_names)
        grown = len(wide) > len(self.wide_types)
        self.wide_types = wide
        return grown

    def ran(self, file: str, name: str) -> bool:
        """Whether a function of torch's has run. `file` is the start of its path inside torch."""
        start = _code.TORCH_FOLDER + file
        return any(
            code.co_name == name and code.co_filename.startswith(start)
            for code, _ in self.code.values()
        )

    def begin(self) -> list[tuple[Any, bytes]]:
        """Prepare to follow a call, and return what `end` needs."""
        self.follows += 1
        # DDP times every hundredth step by waiting for events, which a capture cannot do.
        for model in self.distributed:
            model._set_ddp_runtime_logging_sample_rate(1 << 30)
        return [(generator, _position(generator)) for generator in self.generators]

    def end(self, positions: list[tuple[Any, bytes]]) -> ReasonFields | None:
        """Return why the call that was followed cannot be replayed, as far as this can tell."""
        for model in self.distributed:
            model._set_ddp_runtime_logging_sample_rate(_DDP_SAMPLE_RATE)
        if all(_position(generator) == position for generator, position in positions):
            return None
        remedy = "Draw on the GPU with torch, or outside the call."
        return "", "uses NumPy's random numbers", self.locate(["random", "rng"]), remedy

    def locate(self, names: list[str]) -> str:
        """The user's line that assigns the last of `names`, or else that mentions one of them."""
        users = [
            _code.read(code)
            for code, scope in self.code.values()
            if not _code.is_library(scope.get("__name__"))
        ]
        wanted = [(name, "STORE") for name in names[-1:]] + [(n, "LOAD") for n in reversed(names)]
        for name, operation in wanted:
            for text in users:
                if (line := text.line_of(name, operation)) is not None:
                    return f"{text.code.co_filename}:{line}"
        return ""


def is_numpy_generator(value: object) -> bool:
    random = sys.modules.get("numpy.random")
    return random is not None and isinstance(value, random.RandomState | random.Generator)


def _position(generator: Any) -> bytes:
    return pickle.dumps(generator)
