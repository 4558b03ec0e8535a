"""Calls wrappers from four threads for a long time, checks every result, and watches memory.

    python -m benchmarks.soak --calls 100000

Each thread has its own stream. All share a wrapper that is captured whole and one that runs as
segments, and take the gradients of its weights through the first. In every round a thread also
trains a model of its own with a wrapped step, and makes two more wrappers, makes them raise or run
out of memory, and drops them. Memory is compared between the end of the first third and the end.
"""

import argparse
import contextlib
import copy
import dataclasses
import gc
import mmap
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import torch_cudagraph_ext as cg

THREADS = 4
WIDTH = 32
BATCH = 25  # Results are checked together, so that checking does not dominate.
BATCHES = {"shared": 20, "segmented": 1, "own": 4, "gradients": 2, "steps": 1}  # In one round.
CALLS_PER_ROUND = BATCH * sum(BATCHES.values())
MIB = 1 << 20
HOST_GROWTH_LIMIT = 16 * MIB  # The C allocator's own drift.
GPU_GROWTH_LIMIT = 2 * MIB  # One small segment of torch's allocator.


class Injected(Exception):
    """Raised on purpose."""


def raise_injected(hidden: Tensor) -> None:
    raise Injected


def run_out_of_memory(hidden: Tensor) -> None:
    """Asks for a petabyte, which fails without taking memory from anyone."""
    try:
        hidden.new_empty(1 << 50, dtype=torch.uint8)
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        raise Injected from error


def read_a_value(hidden: Tensor) -> None:
    hidden[0, 0].item()


def while_captured(fault: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    def strike(hidden: Tensor) -> None:
        # A wrapper captures on a stream that is not torch's, and so has its address for a number.
        stream = torch.cuda.current_stream() if hidden.is_cuda else None
        if stream is not None and stream.stream_id == stream.cuda_stream != 0:
            fault(hidden)

    return strike


class Model(nn.Module):
    """Two blocks, with something that may go wrong between them."""

    def __init__(
        self, blocks: nn.ModuleList, between: Callable[[Tensor], None] | None = None
    ) -> None:
        super().__init__()
        self.first, self.second = blocks
        self.between = between

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x)
        if self.between is not None:
            self.between(hidden)
        return self.second(hidden)


@torch.enable_grad()
def gradients_of(model: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(model(x).sin().sum(), list(model.parameters()))


@torch.enable_grad()
def train_step(model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    model(x).sin().sum().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight.sub_(weight.grad, alpha=0.01)


def joined(tensors: Iterable[Tensor | None]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors if tensor is not None])


def trained_gradients(model: nn.Module, step: Callable[..., None], inputs: list[Tensor]) -> Tensor:
    found = []
    for x in inputs:
        step(x)
        found.append(joined(weight.grad for weight in model.parameters()))
    return torch.stack(found)


@dataclasses.dataclass(frozen=True)
class Memory:
    host: int
    gpu: int

    @staticmethod
    def now() -> "Memory":
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return Memory(resident_pages * mmap.PAGESIZE, torch.cuda.memory_reserved())


@dataclasses.dataclass(frozen=True)
class Outcome:
    calls: int
    replays: int
    wrong: int
    gradients: int
    wrong_gradients: int
    wrappers: int
    faults: int
    host_growth: int
    gpu_growth: int

    def problems(self) -> list[str]:
        found = {
            "wrong results": self.wrong > 0,
            "wrong gradients": self.wrong_gradients > 0,
            "host memory grew": self.host_growth > HOST_GROWTH_LIMIT,
            "GPU memory grew": self.gpu_growth > GPU_GROWTH_LIMIT,
            "most calls ran eagerly": torch.cuda.is_available() and 2 * self.replays < self.calls,
        }
        return [problem for problem, happened in found.items() if happened]


class Worker:
    """One thread's inputs, eager's results for them, and its counts."""

    def __init__(self, blocks: nn.ModuleList, rows: int, device: str) -> None:
        self.blocks = blocks
        self.inputs = [torch.randn(rows, WIDTH, device=device) for _ in range(BATCH)]
        self.expected = torch.stack([Model(blocks)(x) for x in self.inputs])
        self.gradients = torch.stack([joined(gradients_of(Model(blocks), x)) for x in self.inputs])
        model = Model(copy.deepcopy(blocks))
        self.trained = trained_gradients(model, partial(train_step, model), self.inputs)
        self.counts: Counter[str] = Counter()

    def run_round(self, shared: nn.Module, segmented: nn.Module, number: int) -> None:
        fault = (raise_injected, run_out_of_memory)[number % 2]
        self.check(shared, BATCHES["shared"])
        self.check(segmented, BATCHES["segmented"])
        self.check_gradients(shared, holds=False)
        self.check_gradients(shared, holds=True)
        self.check_training()
        with self.own_wrapper(None) as own:
            self.check(own, BATCHES["own"] - 2)
            own.between = fault
            self.provoke(own, 1)
            own.between = None
            self.check(own, 1)
        with self.own_wrapper(while_captured(fault)) as own:
            self.provoke(own, 3)
            own.between = None
            self.check(own, 1)

    @torch.enable_grad()
    def warm_up(self, shared: nn.Module) -> None:
        """Make the graphs that two threads need when their calls overlap, as they may only late."""
        held = []
        for x in self.inputs[:6]:
            for loss in [shared(x).sin().sum() for _ in range(2)]:
                held.append(torch.autograd.grad(loss, list(shared.parameters())))

    @contextlib.contextmanager
    def own_wrapper(self, between: Callable[[Tensor], None] | None) -> Iterator[Model]:
        fast = cg.graphed(Model(self.blocks, between))
        yield fast
        self.counts.update(wrappers=1, replays=cg.explain(fast).replays)

    def check(self, fast: nn.Module, batches: int) -> None:
        for _ in range(batches):
            results = torch.stack([fast(x) for x in self.inputs])
            wrong = results.ne(self.expected).flatten(1).any(1).sum()
            self.counts.update(calls=BATCH, wrong=int(wrong))

    def check_gradients(self, fast: nn.Module, *, holds: bool) -> None:
        """If it `holds` them, the gradients are read only after the last call."""
        found = (gradients_of(fast, x) for x in self.inputs)
        flat = [joined(each) for each in (list(found) if holds else found)]
        self.count_gradients(torch.stack(flat), self.gradients)

    def check_training(self) -> None:
        model = Model(copy.deepcopy(self.blocks))
        step = cg.graphed(partial(train_step, model))
        self.count_gradients(trained_gradients(model, step, self.inputs), self.trained)
        self.counts.update(wrappers=1, replays=cg.explain(step).replays)

    def count_gradients(self, found: Tensor, expected: Tensor) -> None:
        wrong = found.ne(expected).any(1).sum()
        self.counts.update(calls=BATCH, gradients=BATCH, wrong_gradients=int(wrong))

    def provoke(self, fast: nn.Module, calls: int) -> None:
        for x, expected in zip(self.inputs[:calls], self.expected, strict=False):
            self.counts.update(calls=1)
            try:
                self.counts.update(wrong=int(not torch.equal(fast(x), expected)))
            except Injected:
                self.counts.update(faults=1)


@torch.no_grad()
def soak(calls: int) -> Outcome:
    """Makes at least `calls` calls, in whole rounds."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2))
    blocks.to(device)
    shared, segmented = cg.graphed(Model(blocks)), cg.graphed(Model(blocks, read_a_value))
    # Two threads to a shape, so that they share both graphs and a pool.
    workers = [Worker(blocks, 4 + thread % 2, device) for thread in range(THREADS)]
    for worker in workers[:2]:
        worker.warm_up(shared)
    rounds = max(3, -(-calls // (THREADS * CALLS_PER_ROUND)))

    # All threads stop for a measurement, and they outlive the last one: cuBLAS keeps memory for
    # each thread and stream.
    memory: list[Memory] = []
    pause = threading.Barrier(THREADS, action=lambda: memory.append(Memory.now()))

    def work(worker: Worker) -> None:
        stream = torch.cuda.Stream() if device == "cuda" else None
        try:
            with torch.no_grad(), torch.cuda.stream(stream):
                pause.wait()
                for number in range(1, rounds + 1):
                    worker.run_round(shared, segmented, number)
                    if number in (rounds // 3, rounds):
                        pause.wait()
        except threading.BrokenBarrierError:
            pass  # The thread that broke it reports why.
        except BaseException:
            pause.abort()
            raise

    # On the CPU a product's bits depend on the number of threads, and a new thread has the default.
    pool = ThreadPoolExecutor(
        THREADS, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)
    )
    with warnings.catch_warnings(), pool:
        warnings.simplefilter("ignore", cg.FallbackWarning)
        list(pool.map(work, workers))

    counts = sum((worker.counts for worker in workers), Counter[str]())
    _, warm, last = memory
    return Outcome(
        calls=counts["calls"],
        replays=counts["replays"] + cg.explain(shared).replays + cg.explain(segmented).replays,
        wrong=counts["wrong"],
        gradients=counts["gradients"],
        wrong_gradients=counts["wrong_gradients"],
        wrappers=counts["wrappers"],
        faults=counts["faults"],
        host_growth=last.host - warm.host,
        gpu_growth=last.gpu - warm.gpu,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=100_000, help="over all threads")
    calls = parser.parse_args().calls
    if calls < 1:
        parser.error(f"--calls must be at least 1, not {calls}")
    device = (
        torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU, with no graphs"
    )
    print(f"{THREADS} threads on {device}", flush=True)
    start = time.perf_counter()
    outcome = soak(calls)
    print(f"calls                {outcome.calls:,} in {time.perf_counter() - start:.1f} s")
    print(f"replays              {outcome.replays:,}")
    print(f"wrappers dropped     {outcome.wrappers:,}")
    print(f"faults injected      {outcome.faults:,}")
    print(f"wrong results        {outcome.wrong:,}")
    print(f"wrong gradients      {outcome.wrong_gradients:,} of {outcome.gradients:,}")
    print(f"host memory growth   {outcome.host_growth / MIB:+.1f} MiB")
    print(f"GPU memory growth    {outcome.gpu_growth / MIB:+.1f} MiB")
    if problems := outcome.problems():
        sys.exit(f"failed: {', '.join(problems)}")


if __name__ == "__main__":
    main()
