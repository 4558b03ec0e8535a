"""DistributedDataParallel and FSDP, over NCCL in one process and over Gloo in two.

Starting a process group is slow, so each test runs many cases and reports each on its own.
"""

import contextlib
import datetime
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from programs import (
    DEVICE,
    ON_GPU,
    TwoBlocks,
    Watched,
    batches,
    compare,
    compared_without_a_gpu,
    convnet,
    mlp,
    run_in_fresh_process,
)
from torch.nn.parallel import DistributedDataParallel
from training_programs import STEPS, fit, images, loss_of, run_steps, sgd, snapshot, whole_step

import torch_cudagraph_ext as cg

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def own(inputs):
    """Makes this rank's inputs differ from the others', though all ranks share a seed."""
    return [x + dist.get_rank() for x in inputs]


def assert_ranks_agree(model):
    weights = torch.cat([param.detach().flatten() for param in model.parameters()])
    first = weights.clone()
    dist.broadcast(first, src=0)
    assert torch.equal(weights, first), "the ranks have drifted apart"


def ddp_around_a_wrapper(**options):
    def program(wrap):
        model = DistributedDataParallel(wrap(convnet()), **options)
        history = fit(model, own(images()))
        assert_ranks_agree(model)
        return history

    compare(program, at_least=STEPS - 4)


def ddp_with_gradients_as_bucket_views():
    ddp_around_a_wrapper(gradient_as_bucket_view=True)


def ddp_that_looks_for_unused_parameters():
    def program(wrap):
        model = TwoBlocks()
        model.unused = mlp()
        model = DistributedDataParallel(wrap(model), find_unused_parameters=True)
        return fit(model, own(batches(STEPS)))

    compare(program, at_least=STEPS - 4)


def no_sync_accumulates_on_each_rank():
    def program(wrap):
        model, history = DistributedDataParallel(wrap(mlp())), []
        optimizer = sgd(model)
        for index, x in enumerate(own(batches(STEPS))):
            syncs = index % 3 == 2
            with contextlib.nullcontext() if syncs else model.no_sync():
                loss_of(model(x)).backward()
            history.append(snapshot(model, optimizer))
            if syncs:
                optimizer.step()
                optimizer.zero_grad()
        assert_ranks_agree(model)
        return history

    compare(program, at_least=STEPS - 4)


def ranks_capture_at_different_calls():
    def program(wrap):
        model = DistributedDataParallel(wrap(mlp(), warmup=2 + 3 * dist.get_rank()))
        inputs = batches(STEPS) + batches(STEPS, rows=4 + dist.get_rank())
        history = fit(model, own(inputs))
        assert_ranks_agree(model)
        return history

    compare(program, at_least=STEPS)


def a_wrapper_around_ddp():
    def program(wrap):
        model = wrap(DistributedDataParallel(mlp()))
        history = fit(model, own(batches(3 * STEPS)))
        assert_ranks_agree(model)
        return history

    compare(program, replayed="somehow")


def captures_collectives():
    return dist.get_backend() == "nccl"


def ddp_inside_a_step():
    # DDP's logger times its first ten steps and every hundredth.
    steps = 110 if captures_collectives() else 3 * STEPS

    def program(wrap):
        model = DistributedDataParallel(convnet())
        optimizer = cg.capturable(sgd(model))
        step = wrap(whole_step(model, optimizer), warmup=2 + dist.get_rank())
        history = [step(x) for x in own(images(steps))], snapshot(model, optimizer)
        assert_ranks_agree(model)
        return history

    if captures_collectives():
        compare(program, at_least=steps - 20)
    else:
        compare(program, replayed="segments")


def no_sync_inside_a_step():
    def program(wrap):
        model = DistributedDataParallel(mlp())
        optimizer = cg.capturable(sgd(model))

        def step(x):
            optimizer.zero_grad()
            with model.no_sync():
                loss_of(model(x[:2])).backward()
            loss_of(model(x[2:])).backward()
            optimizer.step()

        history = run_steps(wrap(step), model, optimizer, own(batches(3 * STEPS)))
        assert_ranks_agree(model)
        return history

    compare(program, replayed="whole" if captures_collectives() else "segments")


def compare_sharded(shard, place):
    def program(wrap):
        model = TwoBlocks()
        if place == "inside":
            model.first, model.second = wrap(model.first), wrap(model.second)
        model.first, model.second = shard(model.first), shard(model.second)
        model = wrap(shard(model)) if place == "outside" else shard(model)
        step = whole_step(model, sgd(model))
        if place == "step":
            step = wrap(step)
        losses = [step(x) for x in own(batches(2 * STEPS))]
        shards = [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
        return losses, [each.detach().clone() for each in shards]

    compare(program, replayed=None)


def fully_shard(module):
    from torch.distributed import device_mesh, fsdp

    return fsdp.fully_shard(
        module, mesh=device_mesh.DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    )


def fully_sharded_data_parallel(module):
    from torch.distributed import fsdp

    return fsdp.FullyShardedDataParallel(module, device_id=0 if ON_GPU else torch.device("cpu"))


def sharded_cases():
    return {
        f"{shard.__name__}, wrapper {place}": lambda s=shard, p=place: compare_sharded(s, p)
        for shard in (fully_shard, fully_sharded_data_parallel)
        for place in ("inside", "outside", "step")
    }


def ddp_cases():
    cases = [
        ddp_around_a_wrapper,
        ddp_with_gradients_as_bucket_views,
        ddp_that_looks_for_unused_parameters,
        no_sync_accumulates_on_each_rank,
        ranks_capture_at_different_calls,
        a_wrapper_around_ddp,
        ddp_inside_a_step,
        no_sync_inside_a_step,
    ]
    return {case.__name__: case for case in cases}


SUITES = {"ddp": ddp_cases, "fsdp": sharded_cases}


def run_rank(suite, backend, rank, world_size, folder):
    """Writes each case's outcome to a file of its own, which a later crash leaves in place."""
    torch.backends.cudnn.deterministic = True
    if ON_GPU:
        torch.cuda.set_device(0)
    store = dist.FileStore(str(Path(folder, "store")), world_size)
    timeout = datetime.timedelta(seconds=30)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    for name, case in SUITES[suite]().items():
        try:
            case()
            outcome = "passed"
        except Exception:
            outcome = traceback.format_exc()
        Path(folder, f"{name} on rank {rank}").write_text(outcome)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("suite", SUITES)
@pytest.mark.parametrize(
    ("backend", "world_size"), [pytest.param("nccl", 1, marks=pytest.mark.gpu), ("gloo", 2)]
)
def test_every_rank_trains_as_in_eager(suite, backend, world_size, tmp_path):
    def launch(rank):
        arguments = suite, backend, rank, world_size, str(tmp_path)
        return run_in_fresh_process(run_rank, *arguments, timeout=90, env=LOOPBACK)

    with ThreadPoolExecutor(world_size) as threads:
        ranks = [threads.submit(launch, rank) for rank in range(world_size)]

    failures = []
    for name in SUITES[suite]():
        for file in (tmp_path / f"{name} on rank {rank}" for rank in range(world_size)):
            outcome = file.read_text() if file.exists() else "did not finish"
            if outcome != "passed":
                failures.append(f"{file.name}: {outcome}")
    failures += [str(rank.exception()) for rank in ranks if rank.exception()]
    assert not failures, "\n".join(failures)
    if not ON_GPU:  # The ranks have noted that in their own processes.
        compared_without_a_gpu.append(suite)


def reduce_among_fake_ranks(world_size):
    """The backend that torch has for tests makes one process pass for many."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)

    def call(x):
        dist.all_reduce(x)
        return x.sin()

    print(Watched(call, batches(1)[0]).objection)


def test_a_collective_among_several_ranks_stays_out_of_graphs():
    assert "rank" in run_in_fresh_process(reduce_among_fake_ranks, 2)
    assert "rank" not in run_in_fresh_process(reduce_among_fake_ranks, 1)
