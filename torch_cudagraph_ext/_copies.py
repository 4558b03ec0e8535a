"""Carries over to a call's arguments what a capture has done to copies of them."""

import collections
import gc
import operator
import types
from collections.abc import Callable
from typing import Any

from ._guards.containers import Parts, put_together, set_attributes, take_apart

Copy = tuple[int | None, Any, Any]
"""A container's place among the arguments, or `None` for a tensor; the copy; and the original."""

Change = tuple[list[Any] | None, dict[str, Any], list[str]]
"""All items if any differs, the attributes that are set, and those that are deleted."""


def changes(copies: list[Copy]) -> list[tuple[Any, ...]]:
    """The place and the `Change` of each container that has one."""
    originals = _Originals(copies)
    return [
        (place, *change)
        for place, copy, original in copies
        if place is not None and (change := _compare(original, copy, originals.is_same))
    ]


def apply(target: Any, items: list[Any] | None, new: dict[str, Any], deleted: list[str]) -> None:
    """Make a `Change`. No code of the target's class runs."""
    if items is not None:
        _set_items(target, items)
    for name in deleted:
        object.__delattr__(target, name)
    set_attributes(target, new)


def contents_of(containers: dict[int, Any]) -> list[tuple[Any, list[Any]]]:
    """What `still_hold` needs."""
    return [(it, _contents(it)) for it in containers.values()]


def still_hold(contents: list[tuple[Any, list[Any]]]) -> bool:
    """Whether no container has changed since."""
    pairs = ((before, _contents(it)) for it, before in contents)
    return all(len(old) == len(new) and all(map(operator.is_, old, new)) for old, new in pairs)


def _contents(container: Any) -> list[Any]:
    items, attributes = take_apart(container) or ([], {})
    return [*items, *attributes.values()]


def put_back(copies: list[Copy], result: object) -> object:
    """Give each original what was done to its copy, and every place in which that was kept.

    Return what takes the place of `result`.
    """
    originals = _Originals(copies)
    by_place = {place: original for place, _, original in copies}
    for place, *change in changes(copies):
        originals.apply(by_place[place], *change)
    sought = [copy for _, copy, _ in copies]
    seen: dict[int, object] = {id(it): it for it in copies}
    while sought:
        holders = [it for it in gc.get_referrers(*sought) if id(it) not in seen]
        sought = [it for it in holders if isinstance(it, tuple)]  # These are replaced in turn.
        seen.update((id(it), it) for it in sought)
        for holder in holders:
            if holder is not originals.replaced:
                originals.replace_in(holder)
    return originals.of(result)


class _Originals:
    def __init__(self, copies: list[Copy]) -> None:
        self._by_id = {id(copy): original for _, copy, original in copies}
        self.replaced: list[object] = []
        """Holds the tuples whose ids are in use."""

    def is_same(self, original: Any, copy: Any) -> bool:
        if type(original) is type(copy) is tuple and len(original) == len(copy):
            return all(map(self.is_same, original, copy))
        return self._by_id.get(id(copy), copy) is original

    def of(self, value: Any) -> Any:
        if isinstance(value, tuple) and id(value) not in self._by_id:
            items = [self.of(item) for item in value]
            if not all(map(operator.is_, items, value)):
                self.replaced.append(value)
                self._by_id[id(value)] = put_together(type(value), (items, {}))
        return self._by_id.get(id(value), value)

    def apply(self, target: Any, items: Any, new: dict[str, Any], deleted: list[str]) -> None:
        items = None if items is None else list(map(self.of, items))
        apply(target, items, {name: self.of(it) for name, it in new.items()}, deleted)

    def replace_in(self, holder: Any) -> None:
        if isinstance(holder, types.CellType):
            holder.cell_contents = self.of(holder.cell_contents)
        elif isinstance(holder, set):
            holder.symmetric_difference_update(holder ^ set(map(self.of, holder)))
        elif (owner := _class_of(holder)) is not None:  # Python keeps a cache of its attributes.
            for name, value in list(holder.items()):
                if self.of(value) is not value:
                    type.__setattr__(owner, name, self.of(value))
        elif change := _compare(holder, holder, lambda it, _: self.of(it) is it):
            self.apply(holder, *change)


def _class_of(holder: Any) -> Any:
    """The class whose own dict this is, or `None`."""
    if type(holder) is not dict or "__module__" not in holder:
        return None
    return next((it for it in gc.get_referrers(holder) if isinstance(it, type)), None)


def _compare(original: Any, copy: Any, is_same: Callable[[Any, Any], bool]) -> Change | None:
    nothing: Parts = [], {}
    if isinstance(original, tuple | slice):
        return None
    old_items, old = take_apart(original) or nothing
    items, attributes = take_apart(copy) or nothing
    same = len(items) == len(old_items) and all(map(is_same, old_items, items))
    new = {k: v for k, v in attributes.items() if k not in old or not is_same(old[k], v)}
    deleted = [name for name in old if name not in attributes]
    return None if same and not new and not deleted else (None if same else items, new, deleted)


def _set_items(target: Any, items: list[Any]) -> None:
    """They are as `take_apart` gives them."""
    if isinstance(target, list):
        list.__setitem__(target, slice(None), items)
    elif isinstance(target, collections.deque):
        collections.deque.__init__(target, items[:-1], items[-1])
    else:
        base: Any = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
        keys = items[::2]
        if len(keys) < len(target) or not all(map(operator.is_, keys, base.keys(target))):
            base.clear(target)
        for key, item in zip(keys, items[1::2], strict=True):
            base.__setitem__(target, key, item)
