"""What the calls of one target have shown about the code that they run."""

import dataclasses
import importlib.util
import pickle
import sys
import weakref
from collections.abc import Iterable
from types import CodeType
from typing import Any

from . import _code

ReasonFields = tuple[str, str, str, str]
Namespace = dict[str, Any]

_WATCHED_LIBRARIES = ("torch.nn.", "torch.ao.", "torch.optim.", "torch.backends.mha")
_DDP_SAMPLE_RATE = 100


@dataclasses.dataclass
class Names:
    """The names in the code that has run, by whose code it is. Once shared, it never changes."""

    every: set[str] = dataclasses.field(default_factory=lambda: {"forward", "__call__"})
    modules: set[str] = dataclasses.field(default_factory=lambda: {"forward", "__call__"})
    """The user's and those of `torch.nn`, which is all the code that looks at a module."""
    users: set[str] = dataclasses.field(default_factory=set)
    data: set[str] = dataclasses.field(default_factory=set)
    """Those of `modules` that may be read as values, and are not only called."""
    wide: set[str] = dataclasses.field(default_factory=set)
    """Those of code that computes names, which lead to the objects that it uses them on."""
    prefixes: set[str] = dataclasses.field(default_factory=set)
    imports: set[str] = dataclasses.field(default_factory=set)

    def copy(self) -> "Names":
        return Names(*(set(words) for words in vars(self).values()))

    def add(self, text: _code.Text, scope: Namespace) -> frozenset[str] | None:
        """Return the globals of this code that are to be watched, if any are."""
        module = scope.get("__name__")
        self.every |= text.names
        if _code.is_library(module):
            if not str(module).startswith(_WATCHED_LIBRARIES):
                return None
            # A constructor, as for a slice of a ModuleList, names all that a module has.
            if not str(module).startswith("torch.optim.") and text.code.co_name != "__init__":
                self.modules |= text.names
                self.data |= text.names
            return frozenset((text.code.co_name, *text.code.co_names))
        self.modules |= text.names
        self.users |= text.names
        self.data |= text.data_names
        self.prefixes |= text.computed_prefixes - {""}
        if "" in text.computed_prefixes:
            self.wide |= text.names
        package = scope.get("__package__")
        self.imports.update(
            importlib.util.resolve_name(name, package)
            for name in text.imports
            if package or not name.startswith(".")
        )
        return text.globals


class Knowledge:
    """The code that has run, and from that the names by which a call can reach state."""

    def __init__(self) -> None:
        self.code: dict[int, tuple[CodeType, Namespace]] = {}
        self.names = Names()
        self.globals: dict[int, tuple[Namespace, frozenset[str]]] = {}
        self.wide_types: frozenset[type] = frozenset()
        """Types that were given to code which computes names, so that all attributes count."""
        self.compiled = False
        self.compares_objects = False
        self.matches_classes = False
        self.follows = 0
        self.generators: list[Any] = []
        """NumPy's that the state holds. No hook sees a draw, so their states are compared."""
        self.distributed: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, found: Iterable[tuple[CodeType, Namespace]]) -> bool:
        """Return whether any of the code is new. Threads may read while another adds."""
        fresh = {id(code): (code, scope) for code, scope in found if id(code) not in self.code}
        names = self.names.copy()
        namespaces = dict(self.globals)
        for code, scope in fresh.values():
            if code.co_filename.startswith(_code.OWN_FOLDER):
                continue
            text = _code.read(code)
            used = names.add(text, scope)
            if not _code.is_library(scope.get("__name__")):
                self.compares_objects |= text.compares_objects
                self.matches_classes |= text.matches_classes
            if used is not None:
                namespaces[id(scope)] = scope, used | namespaces.get(id(scope), (scope, used))[1]
        self.code, self.names, self.globals = {**self.code, **fresh}, names, namespaces
        return bool(fresh)

    def mention(self, words: set[str]) -> bool:
        """Take in names that stand in data and not in code. Return whether any is new."""
        if words <= self.names.users & self.names.data:
            return False
        names = self.names.copy()
        for known in (names.every, names.modules, names.users, names.data):
            known |= words
        self.names = names
        return True

    def widen(self, found: Iterable[tuple[CodeType, type]]) -> bool:
        """Return whether any of the types that code with computed names was given is new."""
        wide = self.wide_types.union(
            cls for code, cls in found if "" in _code.read(code).computed_prefixes
        )
        grown = len(wide) > len(self.wide_types)
        self.wide_types = wide
        return grown

    def is_uncompiled(self) -> bool:
        """Whether calls have been followed, and none has run compiled code."""
        return self.follows > 0 and not self.compiled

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
    return random is not None and isinstance(
        value, random.RandomState | random.Generator | random.BitGenerator
    )


def _position(generator: Any) -> bytes:
    return pickle.dumps(generator)
