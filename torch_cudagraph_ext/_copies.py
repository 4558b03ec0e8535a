"""Hides that a call ran on copies of its arguments, once its capture has been left."""

import collections
import gc
import operator
import types
from typing import Any

import torch

from ._guards.containers import Parts, put_together, set_attributes, take_apart


def put_back(pairs: list[tuple[Any, Any]], result: object) -> object:
    """Give each original what was done to its copy, and every place in which that was kept.

    `pairs` has each copy with its original. Return what takes the place of `result`.
    """
    originals = _Originals(pairs)
    # A container that was passed twice has two copies, of which only one may have changed.
    containers = [(copy, it, take_apart(it)) for copy, it in pairs if not torch.is_tensor(it)]
    for copy, original, before in containers:
        originals.assign(original, before, take_apart(copy))
    sought = [copy for copy, _ in pairs]
    seen = {id(pair): pair for pair in pairs}
    while sought:
        holders = [it for it in gc.get_referrers(*sought) if id(it) not in seen]
        sought = [it for it in holders if isinstance(it, tuple)]  # These are replaced in turn.
        seen.update((id(it), it) for it in sought)
        for holder in holders:
            if holder is not originals.replaced:
                originals.replace_in(holder)
    return originals.of(result)


class _Originals:
    def __init__(self, pairs: list[tuple[Any, Any]]) -> None:
        self._by_id = {id(copy): original for copy, original in pairs}
        self.replaced: list[object] = []
        """Holds the tuples whose ids are in use."""

    def of(self, value: Any) -> Any:
        if isinstance(value, tuple) and id(value) not in self._by_id:
            items = [self.of(item) for item in value]
            if not _are_same(items, list(value)):
                self.replaced.append(value)
                self._by_id[id(value)] = put_together(type(value), (items, {}))
        return self._by_id.get(id(value), value)

    def replace_in(self, holder: Any) -> None:
        if isinstance(holder, types.CellType):
            holder.cell_contents = self.of(holder.cell_contents)
        elif isinstance(holder, set):
            holder.symmetric_difference_update(holder ^ set(map(self.of, holder)))
        else:
            self.assign(holder, take_apart(holder), take_apart(holder))

    def assign(self, target: Any, before: Parts | None, wanted: Parts | None) -> None:
        """Make the changes that lead from one to the other, with originals for copies."""
        if before is None or wanted is None or isinstance(target, tuple | slice):
            return
        (old_items, old), (items, attributes) = before, wanted
        items = [self.of(item) for item in items]
        if not _are_same(items, old_items):
            _set_items(target, items, old_items)
        for name in old.keys() - attributes.keys():
            object.__delattr__(target, name)
        new = {name: self.of(value) for name, value in attributes.items()}
        set_attributes(target, {k: v for k, v in new.items() if k not in old or old[k] is not v})


def _are_same(items: list[Any], others: list[Any]) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


def _set_items(target: Any, items: list[Any], old: list[Any]) -> None:
    """Both lists are as `take_apart` gives them."""
    if isinstance(target, list):
        list.__setitem__(target, slice(None), items)
    elif isinstance(target, collections.deque):
        collections.deque.__init__(target, items[:-1], items[-1])
    else:
        base = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
        if not _are_same(items[: len(old) : 2], old[::2]):
            base.clear(target)
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(target, key, item)
