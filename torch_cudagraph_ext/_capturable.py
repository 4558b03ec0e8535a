"""Switches an optimizer to the form whose step stays on the GPU and can be captured."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

_OptimizerT = TypeVar("_OptimizerT", bound=Optimizer)
_Group = dict[str, Any]

_STOCK_OBSTACLES: dict[type[Optimizer], str] = {
    torch.optim.Adafactor: "reads its step counts and norms from the GPU",
    torch.optim.Adagrad: "counts its steps on the CPU",
    torch.optim.LBFGS: "decides in Python, from the loss, how many iterations to run",
    torch.optim.Muon: "reads a learning rate that is a tensor from the GPU",
    torch.optim.SparseAdam: "works on sparse gradients, whose size changes from step to step",
}


def capturable(optimizer: _OptimizerT) -> _OptimizerT:
    """Switches an optimizer, in place, to its fused and capturable form, and returns it.

    Its step counts and learning rates become tensors beside its parameters, so a step that is
    wrapped with `graphed` can be captured whole, with `scheduler.step()` outside. The form
    survives `load_state_dict`, `add_param_group`, copying and pickling. It rounds differently
    from the stock form.

    Call it once the model is on its device. To set a rate by hand without a new capture, write
    `group["lr"].fill_(rate)`.

    Raises:
        TypeError: `optimizer` is not a `torch.optim.Optimizer`.
        ValueError: it has no such form, or its parameters rule it out. Nothing has changed.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"capturable expects a torch.optim.Optimizer, but got {optimizer!r:.80}")
    _check(optimizer)
    _convert(optimizer)
    if "_keeps_capturable_form" not in vars(optimizer):
        _keep_form(optimizer)
    return optimizer


# A pickled optimizer names this function, and must name it by its public path.
capturable.__module__ = "torch_cudagraph_ext"


def _check(optimizer: Optimizer) -> None:
    obstacle = _obstacle(optimizer)
    if obstacle is not None:
        raise ValueError(
            f"cannot make {type(optimizer).__name__} capturable: {obstacle}. To keep it as it is, "
            "wrap the model with graphed and call the optimizer outside the wrapper."
        )


def _obstacle(optimizer: Optimizer) -> str | None:
    is_sgd = isinstance(optimizer, torch.optim.SGD)
    if not is_sgd and "capturable" not in optimizer.defaults:
        for kind, cause in _STOCK_OBSTACLES.items():
            if isinstance(optimizer, kind):
                return f"it {cause}"
        return "it has no 'capturable' option"

    for index, group in enumerate(optimizer.param_groups):
        where = f"parameter group {index}"
        params = group["params"]
        devices = sorted({str(param.device) for param in params})
        if len(devices) > 1:
            return f"{where} spans {' and '.join(devices)}, and needs a group for each device"
        if any(not (param.is_cuda or param.is_cpu) for param in params):
            return f"{where} is on {devices[0]}, not on a CUDA device or the CPU"
        if group.get("differentiable"):
            return f"{where} has differentiable=True, which no capturable form supports"
        if any(_is_sparse(param) or _is_sparse(param.grad) for param in params):
            return f"{where} has a sparse parameter or gradient, whose size is not fixed"
        if is_sgd and not _can_fuse(optimizer, group):
            return (
                f"{where} has a complex or non-dense parameter, which the fused form refuses, "
                "and every other form of SGD reads its learning rate from the GPU"
            )
    return None


def _is_sparse(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.layout != torch.strided


def _is_dense(tensor: torch.Tensor) -> bool:
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.detach().permute(by_stride).is_contiguous()


def _can_fuse(optimizer: Optimizer, group: _Group) -> bool:
    return (
        isinstance(optimizer, (torch.optim.Adam, torch.optim.SGD))
        # The fused kernel takes betas as numbers, so it would read tensors from the GPU.
        and not any(isinstance(beta, torch.Tensor) for beta in group.get("betas", ()))
        and all(
            not param.requires_grad or (param.is_floating_point() and _is_dense(param))
            for param in group["params"]
        )
    )


def _convert(optimizer: Optimizer) -> None:
    groups = optimizer.param_groups
    every_param = [param for group in groups for param in group["params"]]
    for group in groups:
        neighbours = group["params"] or every_param
        device = neighbours[0].device if neighbours else torch.device("cpu")
        fused = _can_fuse(optimizer, group)
        # torch refuses capturable=True on the CPU unless the optimizer is fused.
        form = {"foreach": None, "capturable": fused or device.type == "cuda"}
        if isinstance(optimizer, (torch.optim.Adam, torch.optim.SGD)):
            form["fused"] = fused
        form = {key: value for key, value in form.items() if key in optimizer.defaults}
        group.update(form)
        optimizer.defaults.update(form)
        _place_rate(group, device)
        for param in group["params"]:
            _place_state(optimizer.state.get(param, {}), param, fused)

    if isinstance(optimizer, (torch.optim.Adam, torch.optim.SGD)):
        # With this flag GradScaler leaves the skipping of a step to the fused kernel. Dampened SGD
        # goes without: a skipped first step would leave its momentum uninitialized.
        vars(optimizer)["_step_supports_amp_scaling"] = all(
            group["fused"] and not group.get("dampening") for group in groups
        )
    # Warm-up steps run uncaptured on purpose, and torch warns of that in a copied optimizer.
    vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True


def _place_rate(group: _Group, device: torch.device) -> None:
    """Makes the rate a float32 scalar on `device`, the only type that fused kernels read."""
    rate = group["lr"]
    if not isinstance(rate, torch.Tensor):
        group["lr"] = torch.full((), rate, dtype=torch.float32, device=device)
        return
    if group.get("initial_lr") is rate:
        group["initial_lr"] = group["lr"].clone()
    if (rate.device, rate.dtype, rate.dim()) != (device, torch.float32, 0):
        # The object stays, because whoever passed a tensor may go on filling it.
        rate.data = rate.detach().to(device, torch.float32).reshape(())


def _place_state(state: dict[str, Any], param: torch.Tensor, fused: bool) -> None:
    for key, value in state.items():
        if not isinstance(value, torch.Tensor):
            continue
        if key == "step" and fused:
            state[key] = value.to(param.device, torch.float32)
        elif fused and value.shape == param.shape and value.stride() != param.stride():
            # Fused kernels walk a parameter and its state with one index.
            state[key] = torch.empty_like(param).copy_(value)
        else:
            state[key] = value.to(param.device)


def _keep_form(optimizer: Optimizer) -> None:
    """Arranges that whatever torch does to the optimizer later leaves it capturable."""
    reload = _Reload()
    optimizer.register_load_state_dict_pre_hook(reload.remember)
    optimizer.register_load_state_dict_post_hook(reload.restore, prepend=True)
    optimizer.register_state_dict_post_hook(_snapshot_rates, prepend=True)
    if isinstance(optimizer, torch.optim.SGD):
        optimizer.register_step_pre_hook(_start_momentum)

    # torch has no hooks for these two. A strong reference would be a cycle, which would keep the
    # state's GPU memory until the collector runs.
    this: Any = weakref.ref(optimizer)
    vars(optimizer).update(
        add_param_group=lambda param_group: _add_param_group(this(), param_group),
        __reduce_ex__=lambda protocol: _reduce(this()),
        _keeps_capturable_form=True,
    )


class _Reload:
    """Loads a checkpoint into the tensors that the optimizer has, which graphs point at."""

    def __init__(self) -> None:
        self._rates: list[Any] = []
        self._state: dict[torch.Tensor, Any] = {}

    def remember(self, optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
        self._rates = [group["lr"] for group in optimizer.param_groups]
        self._state = optimizer.state

    def restore(self, optimizer: Optimizer) -> None:
        rates, old_state = self._rates, self._state
        self._rates, self._state = [], {}
        _convert(optimizer)

        # Groups may share one rate tensor and yet be given different rates by the checkpoint.
        refilled: dict[int, torch.Tensor] = {}
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            if id(rate) not in refilled or torch.equal(refilled[id(rate)], group["lr"]):
                group["lr"] = refilled[id(rate)] = _refill(rate, group["lr"])
        for param, state in optimizer.state.items():
            if isinstance(param, torch.Tensor):
                for key, value in state.items():
                    state[key] = _refill(old_state.get(param, {}).get(key), value)


def _refill(old: Any, new: Any) -> Any:
    """Returns `old` holding the value of `new` where that fits, and `new` otherwise."""
    if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
        return new
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return new
    with torch.no_grad():
        return old.copy_(new)


def _snapshot_rates(optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
    """Keeps a scheduler from changing the rates of a checkpoint that was taken earlier."""
    for group in checkpoint["param_groups"]:
        if isinstance(group["lr"], torch.Tensor):
            group["lr"] = group["lr"].clone()


def _start_momentum(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Gives each of SGD's parameters a momentum of zero, which without dampening is as none.

    Left to itself, fused SGD fails on a parameter that gets its first gradient after the others,
    and goes on from uninitialized memory if GradScaler skips the first step.
    """
    for group in optimizer.param_groups:
        if group["momentum"] == 0 or group["dampening"] != 0:
            continue
        for param in group["params"]:
            if param.requires_grad and optimizer.state[param].get("momentum_buffer") is None:
                optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def _add_param_group(optimizer: Optimizer, group: _Group) -> None:
    type(optimizer).add_param_group(optimizer, group)
    try:
        _check(optimizer)
    except ValueError:
        optimizer.param_groups.pop()
        raise
    _convert(optimizer)


def _reduce(optimizer: Optimizer) -> tuple[Callable[[Optimizer], Optimizer], tuple[Optimizer]]:
    """Pickles and copies as `capturable(plain)`, since torch drops an optimizer's hooks."""
    plain = object.__new__(type(optimizer))
    vars(plain).update(vars(optimizer))
    for name in ("add_param_group", "__reduce_ex__", "_keeps_capturable_form"):
        del vars(plain)[name]
    return capturable, (copy.copy(plain),)
