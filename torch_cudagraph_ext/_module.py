"""A wrapped module: an instance of a subclass of the model's class, with the model's own dict."""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from . import _C
from ._methods import Routes, routed_methods
from ._pad import check_arguments
from ._report import users_line
from ._wrapper import Options, Wrapper, callee_for, for_compiler, recipe, wrap

# What Lightning, `Module.compile` and Hugging Face assign must not reach the original through the
# shared dict: it refers to the wrapper.
_OWN = ("forward", "_compiled_call_impl", "_compiled_call", "_last_compile_config")
_SLOTS = (
    "_cg_original",
    "_cg_engine",
    "_cg_options",
    "_cg_call",
    "_cg_forward",
    "_cg_own",
    "_cg_methods",
)

_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


class _Forward(property):
    """On the class it is the model's function, which `torch.fx` looks for there."""

    def __get__(self, instance: object, owner: Any = None) -> Any:
        if instance is None and owner is not GraphedModule:
            return owner.__bases__[1].forward
        return super().__get__(instance, owner)


class GraphedModule(Wrapper):
    """Comes before the model's class among the bases."""

    __slots__ = ()
    _cg_call: Callable[..., Any]
    _cg_forward: Callable[..., Any]
    _cg_own: dict[str, Any]
    _cg_methods: Routes

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)`, as in slicing a `Sequential`, makes a model and not a wrapper."""
        return cls.__bases__[1](*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """The model's class has been registered once, and its own hook must not do it again."""

    def __eq__(self, other: object) -> bool:
        """Hooks are given the original, and may look it up among `named_modules()`."""
        return other is self or bool(self._cg_original == other)

    def __hash__(self) -> int:
        return hash(self._cg_original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return for_compiler(self, self._cg_original, self._cg_call)(*args, **kwargs)
        if self._cg_own and self._is_redirected():
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        return self._cg_call(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """FSDP and parametrizations swap in a subclass of this, which the original must get."""
        return self._cg_original.__class__

    def _is_redirected(self) -> bool:
        return "forward" in self._cg_own or self._compiled_call_impl is not None

    @_Forward
    def forward(self) -> Any:
        if is_dynamo_compiling():
            return for_compiler(self, self._cg_original.forward, self._cg_forward)
        return self._cg_own.get("forward", self._cg_forward)

    @property
    def _compiled_call_impl(self) -> Any:
        return self._cg_own.get("_compiled_call_impl")

    def __getattr__(self, name: str) -> Any:
        if name in _SLOTS:
            raise AttributeError(name)
        return self._cg_own[name] if name in self._cg_own else getattr(self._cg_original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _OWN:
            setattr(self._cg_original, name, value)
        elif value is self._cg_forward:
            self._cg_own.pop(name, None)
        else:
            self._cg_own[name] = value

    def __delattr__(self, name: str) -> None:
        if name in self._cg_own:
            del self._cg_own[name]
        else:
            delattr(self._cg_original, name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return recipe(self, self._cg_original)

    def __copy__(self) -> Any:
        return wrap_module(copy.copy(self._cg_original), self._cg_options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return wrap_module(copy.deepcopy(self._cg_original, memo), self._cg_options)

    def __prepare_scriptable__(self) -> Any:
        return self._cg_original

    def _replicate_for_data_parallel(self) -> Any:
        return self._cg_original._replicate_for_data_parallel()


def _subclass_of(cls: type) -> type:
    if issubclass(cls, GraphedModule):
        return cls
    subclass = _subclasses.get(cls)
    if subclass is None:
        # Hugging Face finds a model's settings by these names.
        names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        namespace: dict[str, Any] = {"__slots__": _SLOTS, "__doc__": cls.__doc__, **names}
        own = {*vars(GraphedModule), *vars(Wrapper)}
        namespace |= {name: it for name, it in routed_methods(cls).items() if name not in own}
        metaclass: Any = type(cls)
        subclass = _subclasses[cls] = metaclass(cls.__name__, (GraphedModule, cls), namespace)
    return subclass


def _call_forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


def _forward_of(module: Module, engine: _C.Wrapper) -> Callable[..., Any]:
    """Like `module.forward`, signature included: it runs no hooks."""
    callee = callee_for(engine, functools.partial(_call_forward, module), module, hooks=False)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return callee(*args, **kwargs)

    original = getattr(module, "forward", forward)
    return functools.update_wrapper(forward, original, updated=())


@wrap.register(Module)
def wrap_module(module: Module, options: Options) -> Module:
    if options.pad:
        check_arguments(options.pad, module.forward)
    wrapper: Module = object.__new__(_subclass_of(type(module)))
    engine = _C.Wrapper(options.for_engine(type(module).__name__), users_line())
    fields = {
        "__dict__": vars(module),
        "_cg_original": module,
        "_cg_engine": engine,
        "_cg_options": options,
        "_cg_call": callee_for(engine, module, module, hooks=True),
        "_cg_forward": _forward_of(module, engine),
        "_cg_own": {},
        "_cg_methods": {},
    }
    for name, value in fields.items():
        object.__setattr__(wrapper, name, value)
    return wrapper
