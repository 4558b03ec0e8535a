"""What the calls of one target have shown about the code that they run."""

import contextlib
import dataclasses
import functools
import gc
import importlib.util
import pickle
import sys
import weakref
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from . import authors, bytecode, optimizers

ReasonFields = tuple[str, str, str, str]
Namespace = dict[str, Any]

_LOOK_AT_MODULES = ("torch.nn.", "torch.ao.", "torch.backends.mha")
_DDP_SAMPLE_RATE = 100

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_SYNTAX = (
    "neg pos abs invert eq ne lt le gt ge bool int float index len iter next reversed contains "
    "getitem setitem delitem missing getattr getattribute setattr get set call enter exit "
    "torch_function"
)
SPECIAL_METHODS = frozenset(
    {f"__{form}{name}__" for name in _ARITHMETIC.split() for form in ("", "r", "i")}
    | {f"__{name}__" for name in _SYNTAX.split()}
)
"""Those that code reaches without naming them, as `@` reaches `__matmul__`."""


class Monitored(NamedTuple):
    """What the engine saw of one call."""

    code: list[tuple[CodeType, Namespace]]
    wide_types: list[tuple[int, type]]
    """Each with the id of the code that had an instance at hand."""
    in_operators: set[CodeType]
    receivers: dict[int, object]
    """The `self` of each method among `in_operators`, by its address."""
    compiled: bool
    hashed_input: bool
    warned: bool
    objected: bool


class Following(contextlib.ExitStack):
    """What is changed for as long as a call is followed."""

    positions: list[tuple[Any, bytes]]
    """Of NumPy's generators, at its start."""


@dataclasses.dataclass
class Names:
    """The names in the code that has run, by whose code it is. Once shared, it never changes."""

    every: set[str] = dataclasses.field(default_factory=lambda: {"forward", *SPECIAL_METHODS})
    modules: set[str] = dataclasses.field(default_factory=lambda: {"forward", "__call__"})
    """The user's and those of `torch.nn`, which is all the code that looks at a module."""
    users: set[str] = dataclasses.field(default_factory=set)
    data: set[str] = dataclasses.field(default_factory=set)
    """Those of `modules` that may be read as values, and are not only called."""
    wide: set[str] = dataclasses.field(default_factory=set)
    """Those of code that computes names, which lead to the objects that it uses them on."""
    prefixes: set[str] = dataclasses.field(default_factory=set)
    imports: set[str] = dataclasses.field(default_factory=set)
    dotted: set[str] = dataclasses.field(default_factory=set)
    """Those that the user's code loads in order to get at an attribute."""
    undotted: set[str] = dataclasses.field(default_factory=set)

    def copy(self) -> "Names":
        return Names(*(set(words) for words in vars(self).values()))

    def add(self, text: bytecode.Text, scope: Namespace) -> None:
        self.every |= text.names
        if authors.is_library(scope):
            # A constructor, as for a slice of a ModuleList, names all that a module has.
            if scope["__name__"].startswith(_LOOK_AT_MODULES) and text.code.co_name != "__init__":
                self.modules |= text.names
                self.data |= text.names
            return
        for name, dotted in text.loads:
            (self.dotted if dotted else self.undotted).add(name)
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


class Knowledge:
    """The code that has run, and from that the names by which a call can reach state."""

    def __init__(self) -> None:
        self.code: dict[int, tuple[CodeType, Namespace]] = {}
        self.names = Names()
        self.globals: dict[int, tuple[Namespace, frozenset[str]]] = {}
        self.wide_types: frozenset[type] = frozenset()
        """Types that were given to code which computes names, so that all attributes count."""
        self.narrow_code: set[int] = set()
        """The ids of the code that is known to compute no such names."""
        self.compiled = False
        self.compares_objects = False
        self.asks_for_gradients = False
        self.matches_classes = False
        self.follows_paths = False
        self.uses_values_whole = False
        self.warns = False
        self.objected = False
        """Whether the last call did something that says more than its state can."""
        self.in_operators: frozenset[CodeType] = frozenset()
        self.receivers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.lost_receiver: str | None = None
        """The class of one that cannot be held weakly, and so cannot be watched."""
        self.hidden: dict[int, weakref.ref[FunctionType]] = {}
        """Functions that ran, though no name leads to them, for as long as they live."""
        self._sought: set[int] = set()
        self.follows = 0
        self.version = 0
        """Grows whenever a walk over the state would find more than before."""
        self.generators: list[Any] = []
        """NumPy's that the state holds. No hook sees a draw, so their states are compared."""
        self.distributed: weakref.WeakSet[Any] = weakref.WeakSet()
        self.stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        """The optimizers whose `step` is a call step."""
        self._learned_step = False

    def learn(self, call: Monitored) -> bool:
        """Return whether the call has shown that there is more to watch."""
        before = self._findings()
        self.compiled |= call.compiled
        self.warns |= call.warned
        self.objected = call.objected
        self.compares_objects |= call.hashed_input
        self.in_operators |= call.in_operators
        grown = self._add_receivers(call.receivers) | self.add(call.code)
        grown |= self._widen(call.wide_types) or before != self._findings()
        grown |= self._learned_step
        self._learned_step = False
        self.version += grown
        return grown

    def note_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether the optimizer in `args[0]` is stock, and this its step with no closure."""
        optimizer = args[0]
        if not optimizers.is_stock(optimizer) or optimizers.has_closure(args[1:], kwargs):
            return False
        self._learned_step |= optimizer not in self.stepped
        self.stepped.add(optimizer)
        return True

    def _findings(self) -> tuple[object, ...]:
        flags = self.compiled, self.warns, self.compares_objects
        return *flags, self.in_operators, self.lost_receiver

    def _add_receivers(self, found: dict[int, object]) -> bool:
        """Empty `found`, so that those which the call made die. Return whether any other is new."""
        known = set(self.receivers)
        for key in list(found):
            if type(found[key]).__weakrefoffset__:
                self.receivers[key] = found[key]
            else:
                self.lost_receiver = type(found[key]).__name__
        found.clear()
        return not known.issuperset(self.receivers)

    def add(self, found: Iterable[tuple[CodeType, Namespace]]) -> bool:
        """Return whether any of the code is new. Threads may read while another adds."""
        fresh = {id(code): (code, scope) for code, scope in found if id(code) not in self.code}
        if not fresh:
            return False
        self.version += 1
        names = self.names.copy()
        namespaces = dict(self.globals)
        for code, scope in fresh.values():
            if "" not in bytecode.read(code).computed_prefixes:
                self.narrow_code.add(id(code))
            if code.co_filename.startswith((authors.OWN_FOLDER, "<frozen importlib")):
                continue
            text = bytecode.read(code)
            names.add(text, scope)
            if not authors.is_library(scope):
                self.compares_objects |= text.compares_objects
                self.asks_for_gradients |= text.asks_for_gradients
                self.matches_classes |= text.matches_classes
                self.follows_paths |= text.follows_paths
                self.uses_values_whole |= text.uses_values_whole
            if authors.keeps_state(scope):
                used = text.globals | ({code.co_name} if authors.is_library(scope) else set())
                namespaces[id(scope)] = scope, used | namespaces.get(id(scope), (scope, used))[1]
        self.code, self.names, self.globals = {**self.code, **fresh}, names, namespaces
        return True

    def mention(self, words: set[str]) -> bool:
        """Take in names that stand in data and not in code. Return whether any is new."""
        if words <= self.names.users & self.names.data:
            return False
        names = self.names.copy()
        for known in (names.every, names.modules, names.users, names.data):
            known |= words
        self.names = names
        self.version += 1
        return True

    def _widen(self, found: Iterable[tuple[int, type]]) -> bool:
        """Return whether any of the types that code with computed names was given is new."""
        wide = self.wide_types.union(cls for code, cls in found if code not in self.narrow_code)
        grown = len(wide) > len(self.wide_types)
        self.wide_types = wide
        return grown

    def seek_functions(self, found: set[int]) -> bool:
        """Search the heap for the closures that ran, but for those whose code has an id in `found`.

        Return whether there are new ones. A closure that the call itself made is no state.
        """
        inner = {id(it) for code, _ in self.code.values() for it in bytecode.read(code).inner_code}
        alive = {id(function.__code__) for function in self.hidden_functions()}
        wanted = [
            code
            for key, (code, scope) in self.code.items()
            if set(code.co_freevars) - {"__class__"}
            and not authors.is_library(scope)
            and key not in alive | self._sought | inner
            and (key not in found or code in self.in_operators)
        ]
        functions = (
            [it for it in gc.get_referrers(*wanted) if type(it) is FunctionType] if wanted else []
        )
        hidden = self.hidden
        for function in functions:
            hidden[id(function)] = weakref.ref(
                function, functools.partial(hidden.pop, id(function))
            )
        self._sought |= {id(code) for code in wanted} - {id(it.__code__) for it in functions}
        self.version += bool(functions)
        return bool(functions)

    def hidden_functions(self) -> list[FunctionType]:
        return [it for reference in list(self.hidden.values()) if (it := reference()) is not None]

    def lost_closure(self) -> str | None:
        """The name of one that an operator ran and no search finds, as after `gc.freeze()`."""
        return next((it.co_name for it in self.in_operators if id(it) in self._sought), None)

    def may_assign(self, name: str) -> bool:
        """Whether code that has run, but for a constructor, may set this attribute or global."""
        texts = (bytecode.read(it) for it, _ in self.code.values() if it.co_name != "__init__")
        return not self.names.users.isdisjoint({"setattr", "__dict__", "vars", "globals"}) or any(
            name in text.assigned for text in texts if name in text.names
        )

    def is_uncompiled(self) -> bool:
        """Whether calls have been followed, and none has run compiled code."""
        return self.follows > 0 and not self.compiled

    def ran(self, file: str, name: str) -> bool:
        """Whether a function of torch's has run. `file` is the start of its path inside torch."""
        start = authors.TORCH_FOLDER + file
        return any(
            code.co_name == name and code.co_filename.startswith(start)
            for code, _ in self.code.values()
        )

    def begin(self) -> Following:
        """Prepare to follow a call, and return what `end` needs."""
        self.follows += 1
        following = Following()
        following.positions = [(it, _position(it)) for it in self.generators]
        # DDP times every hundredth step by waiting for events, which a capture cannot do.
        for model in self.distributed:
            model._set_ddp_runtime_logging_sample_rate(1 << 30)
            following.callback(model._set_ddp_runtime_logging_sample_rate, _DDP_SAMPLE_RATE)
        for optimizer in list(self.stepped):
            if optimizers.is_stock(optimizer):
                following.enter_context(optimizers.intercepted(optimizer))
            else:
                self.stepped.discard(optimizer)
                self._learned_step = True
        return following

    def end(self, following: Following) -> ReasonFields | None:
        """Return why the call that was followed cannot be replayed, as far as this can tell."""
        following.close()
        if all(_position(generator) == position for generator, position in following.positions):
            return None
        remedy = "Draw on the GPU with torch, or outside the call."
        return "", "uses NumPy's random numbers", self.locate(["random", "rng"]), remedy

    def locate(self, names: list[str]) -> str:
        """The user's line that assigns the last of `names`, or else that mentions one of them."""
        users = [
            bytecode.read(code)
            for code, scope in self.code.values()
            if not authors.is_library(scope)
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
