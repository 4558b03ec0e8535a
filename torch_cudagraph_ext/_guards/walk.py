"""The bookkeeping of one walk over the Python objects that a call can reach."""

import collections
import enum
from collections.abc import Iterable, Iterator, Set
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch

from .._C import _GuardKind as GuardKind
from .containers import COMPARED_TYPES
from .kinds import is_record
from .knowledge import Knowledge, ReasonFields
from .path import Path
from .words import Words

_MAX_OBJECTS = 500_000


Guard = tuple[GuardKind, object, object, bool]
"""With its object, a detail, and whether the object is reached in more than one way."""


class Way(enum.IntEnum):
    """How an object was reached. One that is reached in several ways counts by the first."""

    USERS = 0
    LIBRARYS = 1
    """Through a library's globals. These hold locks and counters that are its own business."""
    WEAKLY = 2
    """By a reference that does not keep it alive, and so neither may the watch."""


class Visit(NamedTuple):
    value: Any
    path: Path
    wide: bool
    """Whether all of its attributes count."""


def beginning_with(prefixes: tuple[str, ...], names: Iterable[str]) -> set[str]:
    return {name for name in list(names) if str(name).startswith(prefixes)} if prefixes else set()


class Walk:
    """What is still to be visited, and what has been found."""

    def __init__(
        self, knowledge: Knowledge, arguments: Set[int], unwatched: dict[int, dict[str, bool]]
    ) -> None:
        """`unwatched` are the keys that count among the arguments, by the id of their dict."""
        self.unwatched = unwatched
        self.knowledge = knowledge
        self.names = knowledge.names
        self.prefixes = tuple(self.names.prefixes)
        self.only_called = self.names.modules - self.names.data
        self.arguments = arguments
        self.meets_hooks = knowledge.ran("autograd/graph.py", "_engine_run_backward") or (
            knowledge.ran("_tensor.py", "register_hook")
        )
        self.way = Way.USERS
        """Of the object that is being visited, and so of those that it leads to."""

        self.objection: ReasonFields | None = None
        self.paths: list[Path] = []
        self.shared: set[int] = set()
        self.tensors: list[torch.Tensor] = []
        self.scripts: list[object] = []
        self.generators: list[object] = []
        self.trainers: list[object] = []
        self.functions: set[int] = set()
        """The ids of their code."""
        self.unrun: list[tuple[CodeType, dict[str, Any]]] = []
        self.mentioned: set[str] = set()
        self.words = Words()

        self._guards: list[tuple[GuardKind, object, object]] = []
        self._seen: dict[tuple[int, bool], object] = {}
        self._open = {way: collections.deque[Visit]() for way in Way}

    def visits(self) -> Iterator[Visit]:
        """Each object that is reached: once, or again if more of it has come to count."""
        users, librarys, weakly = self._open.values()
        while queue := users or librarys or weakly:
            self.way = (
                Way.USERS if queue is users else Way.LIBRARYS if queue is librarys else Way.WEAKLY
            )
            visit = queue.popleft()
            key = id(visit.value)
            if (key, False) in self._seen or (key, True) in self._seen:
                self.shared.add(key)
            if (key, visit.wide) in self._seen or (key, True) in self._seen:
                continue
            if len(self._seen) >= _MAX_OBJECTS:
                self.way = Way.USERS
                return self.object(f"can reach over {_MAX_OBJECTS} Python objects", visit.path)
            self._seen[key, visit.wide] = visit.value
            yield visit

    def guards(self) -> list[Guard]:
        """Those that have a path come first, in the order of `paths`."""
        found = [(kind, it, detail, id(it) in self.shared) for kind, it, detail in self._guards]
        found += [(GuardKind.TENSOR, it, None, False) for it in self.tensors]
        found += [(GuardKind.SCRIPT_MODULE, it, None, False) for it in self.scripts]
        asked = {
            GuardKind.INPUT_IDENTITY: self.knowledge.compares_objects,
            GuardKind.INPUT_VERSION: "_version" in self.names.users,
            GuardKind.INPUT_BASE: "_base" in self.names.users,
            GuardKind.GRADIENTS: "grad" in self.names.every,
            GuardKind.GRADIENT_PRESENCE: self.knowledge.asks_for_gradients,
        }
        return found + [(kind, None, None, False) for kind, needed in asked.items() if needed]

    def guard(self, kind: GuardKind, holder: object, detail: Any, path: Path) -> None:
        if kind == GuardKind.DICT and id(holder) in self.unwatched:
            detail = (*(detail or (None, ())), set(self.unwatched[id(holder)]))
        self._guards.append((kind, holder, detail))
        self.paths.append(path)

    def object(self, cause: str, path: Path) -> None:
        if self.objection is None and self.way != Way.LIBRARYS:
            words = path.words()
            self.objection = (
                path.module,
                f"{cause} ({'.'.join(words)})",
                self.knowledge.locate(words),
                "Pass what the call needs of it as an argument.",
            )

    def reach(self, value: Any, path: Path, wide: bool = False, way: Way | None = None) -> None:
        if type(value) not in COMPARED_TYPES:
            self._open[self.way if way is None else way].append(Visit(value, path, wide))
        elif type(value) is int:
            self.note_word(value, path)

    def note_word(self, value: int | bytes, path: Path) -> None:
        if self.way != Way.LIBRARYS:
            self.words.add(value, path)

    def watch_counters(self, holder: dict[str, Any]) -> None:
        """For a dict whose values may be read with no name in any code."""
        if keys := self.unwatched.get(id(holder)):
            self.unwatched[id(holder)] = {key: False for key, counts in keys.items() if not counts}

    def watched_item(self, holder: dict[Any, Any], key: str) -> Any:
        return None if key in self.unwatched.get(id(holder), ()) else dict.get(holder, key)

    def reach_all(self, values: Iterable[Any], path: Path, wide: bool = False) -> None:
        for value in values:
            self.reach(value, path, wide)

    def reach_attributes(
        self,
        attributes: dict[str, Any],
        names: Set[str] | None,
        path: Path,
        wide: bool,
        all_wide: bool = False,
    ) -> None:
        all_wide |= wide and self.knowledge.follows_paths
        for name in list(attributes) if names is None else attributes.keys() & names:
            value = self.watched_item(attributes, name)
            cls: type = type(value)
            if cls is int or cls not in COMPARED_TYPES:
                leads_on = all_wide or (
                    wide and (name in self.names.wide or name == "_modules" or is_record(cls))
                )
                self.reach(value, Path(path, name, path.module), leads_on)

    def watch_namespace(
        self, attributes: dict[str, Any], names: Set[str], prefixes: tuple[str, ...], path: Path
    ) -> None:
        self.guard(GuardKind.DICT, attributes, (names, prefixes), path)
        self.reach_attributes(attributes, names, path, False)
        self.reach_computed(attributes, names, prefixes, path)

    def watch_dict_of(self, holder: Any, path: Path, wide: bool) -> None:
        self.watch_namespace(vars(holder), self.names.users, self.prefixes_on(holder, wide), path)

    def prefixes_on(self, holder: Any, wide: bool) -> tuple[str, ...]:
        return ("",) if wide or type(holder) in self.knowledge.wide_types else self.prefixes

    def reach_computed(
        self, attributes: dict[str, Any], names: Set[str], prefixes: tuple[str, ...], path: Path
    ) -> None:
        wide = "" in prefixes and self.knowledge.follows_paths
        for name in beginning_with(prefixes, attributes) - names:
            value = self.watched_item(attributes, name)
            # Python's own entries and the imported modules lead to the whole interpreter.
            if not (str(name).startswith("__") or issubclass(type(value), ModuleType)):
                self.reach(value, Path(path, name, path.module), wide)
