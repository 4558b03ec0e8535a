"""A short run of the soak, and proof that it would notice a wrong result."""

import torch
from programs import DEVICE, ON_GPU

from benchmarks import soak


def test_a_short_soak_has_no_wrong_result_and_keeps_no_gpu_memory():
    outcome = soak.soak(5000)
    assert outcome.calls >= 5000 and outcome.faults >= outcome.wrappers // 2 > 0
    assert outcome.wrong == 0, outcome
    assert outcome.gpu_growth <= soak.GPU_GROWTH_LIMIT, outcome
    assert outcome.replays > outcome.calls // 2 or not ON_GPU, outcome


@torch.no_grad()
def test_the_soak_counts_a_stale_result():
    worker = soak.Worker(torch.nn.ModuleList([torch.nn.Tanh(), torch.nn.Tanh()]), 4, DEVICE)
    worker.check(lambda x: worker.expected[0], 1)
    assert worker.counts["wrong"] == soak.BATCH - 1
