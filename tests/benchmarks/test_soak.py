"""A short run of the soak, and proof that it would notice a wrong result."""

import torch
from programs import DEVICE, ON_GPU

from benchmarks import soak


def test_a_short_soak_has_no_wrong_result_and_keeps_no_gpu_memory():
    outcome = soak.soak(5000)
    assert outcome.calls >= 5000 and outcome.faults >= outcome.wrappers // 3 > 0
    assert outcome.faults > outcome.wrappers // 3 or not ON_GPU, "none struck during a capture"
    assert outcome.wrong == outcome.wrong_gradients == 0 < outcome.gradients, outcome
    assert outcome.gpu_growth <= soak.GPU_GROWTH_LIMIT, outcome
    assert outcome.replays > outcome.calls // 2 or not ON_GPU, outcome


def two_layers():
    return torch.nn.ModuleList(torch.nn.Linear(soak.WIDTH, soak.WIDTH) for _ in range(2)).to(DEVICE)


@torch.no_grad()
def test_the_soak_counts_a_stale_result():
    worker = soak.Worker(two_layers(), 4, DEVICE)
    worker.check(lambda x: worker.expected[0], 1)
    assert worker.counts["wrong"] == soak.BATCH - 1


def test_the_soak_counts_a_wrong_gradient():
    worker = soak.Worker(two_layers(), 4, DEVICE)
    worker.check_gradients(soak.Model(worker.blocks, torch.Tensor.neg_), holds=False)
    assert worker.counts["wrong_gradients"] == soak.BATCH
