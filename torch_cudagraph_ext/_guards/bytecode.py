"""What a piece of Python code can read, going by its text."""

import dataclasses
import dis
import functools
import itertools
import re
import sys
from collections.abc import Iterator
from types import CodeType

FIND_MODULES = frozenset({"modules", "import_module", "__import__"})
"""The names by which code gets at a Python module, given that module's name."""

_BY_NAME = frozenset({"getattr", "hasattr", "setattr"})
_LOOKUPS = frozenset({"__getattribute__", "__getattr__"})
_FORMATTED_ATTRIBUTE = re.compile(r"\.(\w+)(?=[^{} ]*})")
_PUSHES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST", "LOAD_SMALL_INT")
_REPLACES = ("LOAD_ATTR", "FORMAT_", "CONVERT_VALUE")
_LOADS_BY_NAME = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_LOADS_A_NAME = (*_LOADS_BY_NAME, "LOAD_METHOD", "LOAD_FAST")
_USES_A_KEY = ("BINARY_SUBSCR", "CALL", "PRECALL")
_USES_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_LOADS_AND_STORES = (("LOAD_ATTR", "STORE_ATTR"), ("LOAD_GLOBAL", "STORE_GLOBAL"))
_SHOW_OR_COMPARE = frozenset({"str", "repr", "format", "index", "count", "eq", "ne"})
_UNKNOWN = ("", False)


@dataclasses.dataclass(frozen=True)
class Text:
    """The names in one function."""

    code: CodeType

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """All that could be an attribute: its names, its strings, and the name that finds it."""
        return frozenset((self.code.co_name, *self.code.co_names, *_strings(self.code.co_consts)))

    @functools.cached_property
    def steps(self) -> list[dis.Instruction]:
        """All its instructions, with the prefixes of long ones, to which a jump may lead."""
        return list(dis.get_instructions(self.code))

    def step_at(self, offset: int) -> int:
        """The index of the one that a frame is running, given its `f_lasti`."""
        return max(i for i, step in enumerate(self.steps) if step.offset <= offset)

    @functools.cached_property
    def _instructions(self) -> list[dis.Instruction]:
        return [i for i in self.steps if i.opname != "EXTENDED_ARG"]

    @functools.cached_property
    def globals(self) -> frozenset[str]:
        if "globals" in self.code.co_names:
            return self.names
        return frozenset(
            i.argval for i in self._instructions if i.opname.endswith(("_GLOBAL", "_NAME"))
        )

    @functools.cached_property
    def data_names(self) -> frozenset[str]:
        """The `names` but for those that it only calls, as `step` in `optimizer.step()`."""
        used = {i.argval for i in self._instructions if i.opcode in dis.hasname and not _calls(i)}
        return frozenset((*used, *_strings(self.code.co_consts)))

    @functools.cached_property
    def assigned(self) -> frozenset[str]:
        """The attributes and globals that it stores or deletes."""
        writes = (it for it in self._instructions if it.opname.startswith(("STORE_", "DELETE_")))
        return frozenset(it.argval for it in writes if it.opcode in dis.hasname)

    @functools.cached_property
    def counters(self) -> frozenset[str]:
        """The names that it uses only as `count` in `self.count += 1`."""
        steps = [it for it in self._instructions if it.opname not in ("SWAP", "ROT_TWO")]
        counting: set[int] = set()
        for load, amount, add, store in zip(steps, steps[1:], steps[2:], steps[3:], strict=False):
            if (
                (load.opname, store.opname) in _LOADS_AND_STORES
                and load.argval == store.argval
                and amount.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
                and type(amount.argval) is int
                and (add.argrepr == "+=" or add.opname == "INPLACE_ADD")
            ):
                counting |= {load.offset, store.offset}
        others = {
            it.argval for it in steps if it.opcode in dis.hasname and it.offset not in counting
        }
        return frozenset(self.code.co_names) - others - set(_strings(self.code.co_consts))

    @functools.cached_property
    def compares_objects(self) -> bool:
        """Whether it may ask if an input is some other tensor, as in `x is self.empty`."""
        return any(
            step.opname == "IS_OP" and before.opname != "LOAD_CONST"
            for before, step in itertools.pairwise(self._instructions)
        )

    @functools.cached_property
    def uses_values_whole(self) -> bool:
        """Whether it may compare two objects or show one, for which native code reads them."""
        return not _SHOW_OR_COMPARE.isdisjoint(self.code.co_names) or any(
            (step.opname == "CONTAINS_OP" or step.argval in ("==", "!="))
            and before.opname != "LOAD_CONST"
            or step.opname.startswith("FORMAT_")
            and before.opname in _LOADS_BY_NAME
            for before, step in itertools.pairwise(self._instructions)
        )

    @functools.cached_property
    def loads(self) -> frozenset[tuple[str, bool]]:
        """Each name that it loads, and whether that is only on the way to an attribute."""
        return frozenset(
            (step.argval, after.opname in _USES_AN_ATTRIBUTE)
            for step, after in itertools.pairwise(self._instructions)
            if step.opname in _LOADS_BY_NAME
        )

    @functools.cached_property
    def asks_for_gradients(self) -> bool:
        """Whether it may look at a `.grad`, and does not only assign one."""
        loaded = (name for name, _ in self.loads)
        return "grad" in (*loaded, *_strings(self.code.co_consts))

    @functools.cached_property
    def follows_paths(self) -> bool:
        """Whether it may use computed names on objects that it never holds in a variable."""
        if "" not in self.computed_prefixes:
            return False
        return "attrgetter" in self.code.co_names or any(
            _loads_getattr(step) and (not _calls_global(step) or _loads_getattr(after))
            for step, after in itertools.pairwise(self._instructions)
        )

    @functools.cached_property
    def passed_on(self) -> frozenset[tuple[str, ...]]:
        """The globals that it uses as values, as ("time", "time") in `iter(time.time, 0)`."""
        steps, found = self._instructions, set()
        for at, step in enumerate(steps):
            if step.opname != "LOAD_GLOBAL" or _calls_global(step):
                continue
            if sys.version_info < (3, 11) and not _is_argument(steps, at):
                continue
            dotted = list(itertools.takewhile(_loads_attribute, steps[at + 1 :]))
            # From Python 3.13 on, this follows a function of a module that is about to be called.
            called = (
                sys.version_info >= (3, 13) and steps[at + len(dotted) + 1].opname == "PUSH_NULL"
            )
            if not (called or any(map(_calls, dotted))):
                found.add(tuple(it.argval for it in (step, *dotted)))
        return frozenset(found)

    @functools.cached_property
    def inner_code(self) -> tuple[CodeType, ...]:
        return tuple(it for it in self.code.co_consts if isinstance(it, CodeType))

    @functools.cached_property
    def matches_classes(self) -> bool:
        """Whether it reads the attributes that a class's `__match_args__` names."""
        return any(step.opname == "MATCH_CLASS" for step in self._instructions)

    @functools.cached_property
    def imports(self) -> frozenset[str]:
        """With a leading dot for each level of a relative import."""
        steps = self._instructions
        return frozenset(
            "." * steps[at - 2].argval + step.argval
            for at, step in enumerate(steps)
            if step.opname == "IMPORT_NAME"
        )

    @functools.cached_property
    def finds_modules(self) -> bool:
        """Whether it may look a module up by a name that is data, as in `sys.modules[name]`."""
        names = set(self.code.co_names)
        return bool(names & {"import_module", "__import__"}) or (
            "modules" in names and ("sys" in names or "modules" in self.globals)
        )

    @functools.cached_property
    def computed_module_lookup(self) -> str | None:
        """If it `finds_modules`: with what, where the name is no literal and not its `__name__`."""
        steps = [it for it in self._instructions if it.opname != "PUSH_NULL"]
        for at, step in enumerate(steps):
            if _loads_module_finder(steps, at) and not _has_known_key(steps, at):
                return str(step.argval)
        return None

    @functools.cached_property
    def computed_prefixes(self) -> frozenset[str]:
        """How the attribute names that it computes begin; "" if they could be anything."""
        if not {"vars", "__dict__", "attrgetter"}.isdisjoint(self.code.co_names):
            return frozenset({""})
        # A class's own lookup only passes on a name that is in the text of its caller.
        if not _LOOKUPS.isdisjoint(self.code.co_names) and self.code.co_name not in _LOOKUPS:
            return frozenset({""})
        if _BY_NAME.isdisjoint(self.code.co_names):
            return frozenset()
        found = (
            self._prefix_of_name(at)
            for at, step in enumerate(self._instructions)
            if step.opname == "LOAD_GLOBAL" and step.argval in _BY_NAME
        )
        return frozenset(prefix for prefix in found if prefix is not None)

    def _prefix_of_name(self, at: int) -> str | None:
        """For the `getattr` at this instruction. None for a literal, as in `getattr(a.b, "c")`."""
        stack: list[tuple[str, bool]] = []  # How each value begins, and whether that is all of it.
        for step in self._instructions[at + 1 :]:
            if step.opname.startswith(("CALL", "PRECALL")) and 2 <= len(stack) == step.arg:
                beginning, is_whole = stack[1]
                return None if is_whole else beginning
            if step.opname == "LOAD_CONST" and isinstance(step.argval, str):
                stack.append((step.argval, True))
            elif step.opname == "BUILD_STRING" and 0 < step.argval <= len(stack):
                stack[-step.argval :] = [(stack[-step.argval][0], False)]
            elif step.opname.startswith(_PUSHES):
                stack += [_UNKNOWN] * dis.stack_effect(step.opcode, step.arg)
            elif step.opname.startswith(_REPLACES) and stack:
                growth = dis.stack_effect(step.opcode, step.arg)
                stack[min(growth, 0) - 1 :] = [_UNKNOWN] * (max(growth, 0) + 1)
            else:
                break
        return ""

    def line_of(self, name: str, operation: str) -> int | None:
        """The first line with an instruction such as "STORE" or "LOAD" on `name`."""
        lines = dict(dis.findlinestarts(self.code))
        line = None
        for instruction in self._instructions:
            line = lines.get(instruction.offset, line)
            if instruction.opname.startswith(operation) and instruction.argval == name:
                return line
        return None


def _calls(step: dis.Instruction) -> bool:
    """From Python 3.12 on, the lowest bit of LOAD_ATTR's argument marks a method call."""
    marked = sys.version_info >= (3, 12) and step.opname == "LOAD_ATTR" and (step.arg or 0) % 2 == 1
    return marked or step.opname == "LOAD_METHOD"


def _loads_module_finder(steps: list[dis.Instruction], at: int) -> bool:
    """As an attribute, `modules` is one only of `sys`: a model has its own."""
    step = steps[at]
    if not (step.opname.startswith(_LOADS_A_NAME) and step.argval in FIND_MODULES):
        return False
    return step.argval != "modules" or not _loads_attribute(step) or steps[at - 1].argval == "sys"


def _has_known_key(steps: list[dis.Instruction], at: int) -> bool:
    """For the `sys.modules`, with or without `get`, or the function that imports, loaded here."""
    at += 2 if steps[at + 1].argval == "get" else 1
    key = steps[at]
    if key.opname == "CONTAINS_OP":  # It finds no module.
        return True
    if key.opname != "LOAD_CONST" and (key.opname, key.argval) != ("LOAD_GLOBAL", "__name__"):
        return False
    use = steps[at + 1]
    return use.opname.startswith(_USES_A_KEY) or use.argrepr in ("[]", "None")


def _is_argument(steps: list[dis.Instruction], at: int) -> bool:
    """Python 3.10 marks no call, so this knows only a first argument and a last `key`."""
    after = next(itertools.dropwhile(_loads_attribute, steps[at + 1 :]))
    is_key = isinstance(after.argval, tuple) and after.argval[-1:] == ("key",)
    return is_key or steps[at - 1].argval in ("map", "filter", "iter")


def _loads_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _loads_getattr(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_GLOBAL" and step.argval == "getattr"


def _calls_global(step: dis.Instruction) -> bool:
    """From Python 3.11 on, the lowest bit of LOAD_GLOBAL's argument marks a call."""
    return sys.version_info >= (3, 11) and (step.arg or 0) % 2 == 1


def _strings(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str) and constant.isidentifier():
            yield constant
        elif isinstance(constant, str):
            yield from _FORMATTED_ATTRIBUTE.findall(constant)
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)


@functools.lru_cache(maxsize=8192)
def _read(code: CodeType, _file: str) -> Text:
    return Text(code)


def read(code: CodeType) -> Text:
    """Code objects compare equal across files, so the file is part of the key."""
    return _read(code, code.co_filename)
