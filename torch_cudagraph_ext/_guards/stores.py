"""Finds the state that a target's calls replace. Later calls have it among their arguments."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from . import bytecode
from .containers import COMPARED_TYPES, is_plain, take_apart
from .knowledge import Knowledge
from .path import REGISTRIES

_MOST_LESSONS = 8
_MOST_ITEMS = 1024
_DEEPEST = 6
_CONTAINERS = (list, tuple, dict, collections.deque, collections.OrderedDict)
_MISSING: Any = object()
_numbers = itertools.count(1)


class Place(NamedTuple):
    """An item of a dict, which may be an object's attributes or a module's globals."""

    holder: dict[str, Any]
    key: str
    counts: bool
    """Whether the code only ever adds to it."""
    in_holder: int = 1
    """How many places its holder has."""


class Stores(NamedTuple):
    """The engine reads these fields by position."""

    places: tuple[Place, ...] = ()
    opened_types: frozenset[type] = frozenset()
    """The classes of arguments that count by their contents, and not by their identity."""
    number: int = 0
    """No other has it."""
    lessons: int = 0

    def unwatched(self, knowledge: Knowledge) -> dict[int, dict[str, bool]]:
        """The keys that need no guard, with whether each counts, by the id of their dict."""
        found: dict[int, dict[str, bool]] = collections.defaultdict(dict)
        for holder, key, counts, _ in self.places:
            if not counts or _only_counts(knowledge, key):
                found[id(holder)][key] = counts
        return dict(found)


def learn(
    known: Stores | None,
    knowledge: Knowledge,
    rebound: list[tuple[Any, list[Any], list[Any]]],
    dicts: list[tuple[Any, list[Any]]],
    arguments: list[object],
) -> Stores | None:
    """Return `None` unless all that has changed can be stores.

    `rebound` has each container that has changed, with its values before and now. There a dict's
    keys and values take turns, and the class of tensors stands for one that is gone. `dicts` are
    all that were watched, with their values.
    """
    known = known or Stores()
    watched = {id(holder) for holder, _ in dicts}
    places = {(id(it.holder), it.key): it for it in known.places if id(it.holder) in watched}
    ways = {key: way for it in arguments for key, way in _ways(it, frozenset(), _DEEPEST)}
    changed = [(ways[id(holder)], before) for holder, before, _ in rebound if id(holder) in ways]
    if changed and not any(it is torch.Tensor for _, before in changed for it in before):
        return None  # What fills itself once is better known by its identity.
    for holder, before, now in rebound:
        for place in () if id(holder) in ways else _places(knowledge, holder, before, now, dicts):
            if place is None:
                return None
            places[id(place.holder), place.key] = place
    opened = known.opened_types.union(*(way for way, _ in changed))
    is_news = opened != known.opened_types or places.keys() - {
        (id(h), k) for h, k, *_ in known.places
    }
    if (rebound and not is_news) or known.lessons == _MOST_LESSONS or len(places) > _MOST_ITEMS:
        return None
    in_holder = collections.Counter(holder for holder, _ in places)
    counted = (it._replace(in_holder=in_holder[id(it.holder)]) for it in places.values())
    return Stores(tuple(counted), opened, next(_numbers), known.lessons + 1)


def _ways(value: Any, way: frozenset[type], depth: int) -> Iterator[tuple[int, frozenset[type]]]:
    """The ids of the containers in an argument, with the classes of the objects around each."""
    cls = type(value)
    is_object = is_plain(cls) and not issubclass(cls, torch.nn.Module | torch.optim.Optimizer)
    parts = take_apart(value) if depth > 0 and (is_object or cls in _CONTAINERS) else None
    if parts is None or any(
        type(it) in _CONTAINERS and len(it) > _MOST_ITEMS for it in (value, *parts[1].values())
    ):
        return
    way = way | {cls} if is_object else way
    yield id(getattr(value, "__dict__", value) if is_object else value), way
    for part in (*parts[0], *parts[1].values()):
        yield from _ways(part, way, depth - 1)


def _places(
    knowledge: Knowledge, holder: Any, before: list[Any], now: list[Any], dicts: list[Any]
) -> Iterator[Place | None]:
    """`None` for a change that is no store. What keeps growing is none: no call would recur."""
    for outer, items in dicts:
        for key, value in zip(items[::2], items[1::2], strict=True):
            if (
                type(key) is str
                and key not in REGISTRIES
                and any(it is holder for it in _nested(value))
            ):
                yield _place(outer, key) if len(before) == len(now) else None
                return
    if not _takes_stores(holder) or any(type(it) is not str for it in before[::2] + now[::2]):
        yield None
        return
    old, new = (dict(zip(it[::2], it[1::2], strict=True)) for it in (before, now))
    for key in {**old, **new}:
        was, value = old.get(key, _MISSING), new.get(key, _MISSING)
        if was is value or type(was) is type(value) in COMPARED_TYPES and was == value:
            continue
        if type(was) is type(value) is int and _only_counts(knowledge, key):
            yield Place(holder, key, True)
        else:
            grows = (
                type(was) in _CONTAINERS and type(value) in _CONTAINERS and len(was) < len(value)
            )
            yield None if grows else _place(holder, key)


def _takes_stores(holder: object) -> bool:
    """Python keeps a cache of what a class's dict holds, and an OrderedDict its own order."""
    return type(holder) is dict and "__module__" not in holder


def _place(holder: dict[str, Any], key: str) -> Place | None:
    """For one that holds tensors with no gradients, alone or in plain containers."""
    leaves = [it for it in _nested(holder.get(key)) if type(it) not in _CONTAINERS]
    tensors = [it for it in leaves if type(it) not in COMPARED_TYPES]
    fits = all(type(it) is torch.Tensor and not it.requires_grad for it in tensors)
    return Place(holder, key, False) if _takes_stores(holder) and tensors and fits else None


def _nested(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    yield value
    if type(value) in _CONTAINERS:
        for item in list(value.values() if isinstance(value, dict) else value):
            yield from _nested(item, depth - 1) if depth > 0 else [_MISSING]


def _only_counts(knowledge: Knowledge, name: str) -> bool:
    names = knowledge.names
    if names.wide or "globals" in names.users or name.startswith(tuple(names.prefixes)):
        return False
    texts = (bytecode.read(code) for code, scope in knowledge.code.values())
    uses = [name in text.counters for text in texts if name in text.names]
    return bool(uses) and all(uses)
