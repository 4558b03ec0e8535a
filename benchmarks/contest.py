"""One workload's job: make its peers, weigh them, time them and check them."""

import copy
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter

import torch._inductor.config
from torch import nn

import torch_cudagraph_ext as cg
from benchmarks import equality, peers
from benchmarks.footprint import describe, measure_memory
from benchmarks.peers import MAKERS, Peer
from benchmarks.processes import Row
from benchmarks.report import COMPILING_PEERS
from benchmarks.timing import time_calls, time_in_turns
from benchmarks.workloads import WORKLOADS, configure_torch

_CHECKED_INPUTS = 50
_ROTATED_INPUTS = 4
_COMPILE_THREADS = 3


@dataclass(frozen=True)
class Plan:
    """What to measure of each workload."""

    peers: list[str]
    seconds: float
    memory: bool
    checks: bool
    stress_calls: int


class _Contest:
    def __init__(self, workload_name: str, plan: Plan, row: Row) -> None:
        workload = WORKLOADS[workload_name]
        configure_torch(gradients=workload.trains)
        torch._inductor.config.compile_threads = _COMPILE_THREADS
        self.plan, self.row = plan, row
        self.model = workload.model()
        self.inputs = workload.inputs(_CHECKED_INPUTS)
        self.few_inputs = self.inputs[:_ROTATED_INPUTS]
        self.names = [
            name
            for name in MAKERS
            if name in plan.peers and (workload.trains or name != "wrapped_module")
        ]
        self.peers: dict[str, Peer] = {}
        self.eager = peers.eager(self.model, self.inputs[0])
        self.other_path = False

    @cached_property
    def compiled(self) -> Peer:
        """Plain `torch.compile`. Its two peers share it, so that they run the same kernels."""
        peer = peers.eager(peers.compiled(self.copy_model()), self.inputs[0])
        peers.warm_up(peer.call, self.inputs[0])
        return peer

    def copy_model(self) -> nn.Module:
        """Peers get a model each, or they would share gradients and autograd's choice of stream."""
        return copy.deepcopy(self.model)

    def note(self, name: str, **figures: object) -> None:
        self.row.record(peers={name: figures})

    def warm_libraries(self) -> None:
        """Load the kernels of both paths through the model, so that no peer is charged for it."""
        plain = equality.Outcome.of(self.eager, self.inputs[0])
        with equality.as_if_capturing():
            captured = equality.Outcome.of(self.eager, self.inputs[0])
        self.other_path = equality.difference(plain.results, captured.results) > 0
        self.row.record(other_path=self.other_path)

    def weigh(self) -> None:
        for name in self.names:
            if name not in COMPILING_PEERS:
                with self.row.step(f"memory of {name}"):
                    figures = measure_memory(MAKERS[name], self.model, self.few_inputs)
                    if name == "graphed_callables":
                        del figures["left_mib"]  # Its graphs live in the model itself.
                    self.note(name, **figures)

    def make_peers(self) -> None:
        for name in self.names:
            with self.row.step(f"make {name}"):
                began = perf_counter()
                model = self.compiled.model if "compiled" in name else self.copy_model()
                peer = MAKERS[name](model, self.inputs[0])
                if peer.wrapper is None:
                    time_calls(peer.call, self.inputs, 2)
                self.peers[name] = peer
                self.note(name, prepare_s=round(perf_counter() - began, 2))

    def time(self) -> None:
        """Wrappers settle here, as they choose between their forms by the clock."""
        settling: dict[str, list[float]] = {}
        for name in [name for name, peer in self.peers.items() if peer.wrapper is not None]:
            peer = self.peers.pop(name)
            with self.row.step(f"settle {name}"):
                settling[name] = peers.settle(peer, self.inputs)
                self.peers[name] = peer
        with self.row.step("time"):
            calls = {name: peer.call for name, peer in self.peers.items()}
            times = time_in_turns(calls, self.few_inputs, self.plan.seconds)
            self.row.record(peers=times)
            eager = times["eager"]["us"] / 1e6
            for name, seconds in settling.items():
                self.note(name, setup_s=round(sum(max(s - eager, 0) for s in seconds), 3))
        for name in settling:
            with self.row.step(f"describe {name}"):
                self.note(name, **describe(self.peers[name].wrapper))

    def check(self, names: list[str], reference: Peer) -> None:
        chosen = {name: self.peers[name] for name in names if name in self.peers}
        if chosen:
            with self.row.step(f"check {', '.join(chosen)}"):
                for name, check in equality.compare(chosen, reference, self.inputs).items():
                    self.note(name, checks={"fresh inputs": check})

    def stress(self) -> None:
        names = [name for name in ("wrapped", "wrapped_module") if name in self.peers]
        for name in names:
            with self.row.step(f"scramble {name}"):
                cg._C._scramble_overlap(True)
                try:
                    peer = MAKERS[name](self.copy_model(), self.inputs[0])
                    peers.settle(peer, self.inputs)
                    checks = equality.compare({name: peer}, self.eager, self.inputs[:10])
                finally:
                    cg._C._scramble_overlap(False)
                self.note(name, checks={"reordered": checks[name]})
        for name in names[:1]:
            with self.row.step(f"rival of {name}"):
                check = equality.compare_beside_rival(
                    self.peers[name], self.eager, self.few_inputs, self.plan.stress_calls
                )
                self.note(name, checks={"beside a rival": check})


def run(workload: str, plan: Plan, row: Row) -> None:
    """Measure one workload."""
    contest = _Contest(workload, plan, row)
    with row.step("warm libraries"):
        contest.warm_libraries()
    if plan.memory:
        contest.weigh()
    contest.make_peers()
    with row.alone():
        contest.time()
    if plan.checks:
        by_hand = [] if contest.other_path else ["by_hand"]
        ours = ["wrapped", "wrapped_plain", "wrapped_unfused", "wrapped_module"]
        contest.check([*by_hand, *ours], contest.eager)
        if "wrapped_compiled" in contest.peers:
            contest.check(["wrapped_compiled"], contest.compiled)
    if plan.stress_calls:
        contest.stress()


def fill_compiler_cache(workload: str, plan: Plan, row: Row) -> None:
    """Compile the plain form into Inductor's cache while `run` is busy with reduce-overhead."""
    _Contest(workload, plan, row).compiled  # noqa: B018
