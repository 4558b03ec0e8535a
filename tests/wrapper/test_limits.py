"""Endless variety stays within the cache's limits; so do arguments without end."""

import pytest
import torch
from programs import CALLS, SEGMENT_CALLS, WIDTH, Reads, batches, compare, mlp, randn, reserved

import torch_cudagraph_ext as cg

pytestmark = pytest.mark.usefixtures("no_grad")

MIB = 1 << 20


def small(x):
    return x.sin() * 2


def creation_times(wrap):
    """Tells graphs apart, also after they have been dropped."""
    return {g.statistics().created_at for fast in wrap.wrappers for g in cg.graphs(fast)}


def test_a_thousand_shapes_that_never_recur_are_never_captured():
    def program(wrap):
        fast = wrap(small)
        return torch.cat([fast(randn(size)) for size in range(1, 1001)])

    compare(program, replayed="never")


@pytest.mark.parametrize("order", ["in turn", "in bursts", "at random"])
def test_many_shapes_that_recur_cause_no_storm_of_captures(order):
    sizes = {
        "in turn": list(range(1, 101)) * 8,
        "in bursts": [size for size in range(1, 201) for _ in range(4)],
        "at random": torch.randint(1, 101, (800,)).tolist(),
    }[order]

    def program(wrap):
        fast, results, captured = wrap(small), [], set()
        for size in sizes:
            results.append(fast(randn(size)))
            held = creation_times(wrap)
            assert len(held) <= 4
            captured |= held
        assert len(captured) <= 16
        return torch.cat(results)

    compare(program, replayed="somehow", max_graphs=4, strict=True)


def test_a_float_that_never_repeats_is_never_stale_and_fills_no_cache():
    def program(wrap):
        model = mlp()
        fast = wrap(lambda x, temperature: model(x) / temperature)
        results = torch.cat([fast(x, 1 + i / 7) for i, x in enumerate(batches(300))])
        assert len(creation_times(wrap)) <= 1
        with wrap.replaying():
            return results, [fast(x, 0.5) for x in batches(SEGMENT_CALLS)]

    compare(program, replayed="somehow")


def test_a_full_cache_keeps_its_graphs_against_signatures_that_are_used_no_more():
    def program(wrap):
        fast = wrap(small)
        results = [fast(randn(size)) for size in (1, 2) for _ in range(CALLS)]
        held = creation_times(wrap)
        with wrap.replaying(40):
            results += [fast(randn(size)) for _ in range(20) for size in (1, 2, 3)]
        assert creation_times(wrap) == held
        return results

    wrap = compare(program, replayed="somehow", max_graphs=2)
    assert not wrap.graphing or any("max_graphs" in note for note in wrap.report.notes)


def test_a_signature_that_is_used_much_more_displaces_the_least_used():
    def program(wrap):
        fast = wrap(small)
        results = [fast(randn(size)) for size in (1, 2) for _ in range(CALLS)]
        results += [fast(randn(size)) for _ in range(150) for size in (1, 3)]
        with wrap.replaying(2):
            results += [fast(randn(1)), fast(randn(3))]
        assert len(creation_times(wrap)) <= 2
        return torch.cat(results)

    compare(program, replayed="somehow", max_graphs=2)


def test_max_graphs_counts_signatures_and_not_segments():
    def program(wrap):
        fast = wrap(Reads())
        results = [fast(x) for rows in (2, 3) for x in batches(SEGMENT_CALLS, rows=rows)]
        assert len(creation_times(wrap)) == (2 if wrap.graphing else 0)
        return results

    compare(program, replayed="segments", max_graphs=1)


@pytest.mark.gpu
@pytest.mark.parametrize("pooling", [True, False])
def test_graph_memory_stays_within_max_memory(pooling):
    def program(wrap):
        before = reserved()
        fast, results = wrap(lambda x: (x.sin() + x.cos()).sum()), []
        for mebibytes in range(2, 50, 4):
            results += [fast(randn(mebibytes * MIB // 4)).item() for _ in range(4)]
            assert reserved() - before <= 128 * MIB + 2 * MIB
        return results

    cg.configure(enable_memory_pooling=pooling)
    compare(program, replayed="somehow", max_memory=128 * MIB, strict=True)


def test_a_graph_larger_than_max_memory_is_not_kept():
    def program(wrap):
        fast = wrap(small)
        results = [fast(randn(MIB)).sum() for _ in range(2 * CALLS)]
        assert not creation_times(wrap)
        return results

    wrap = compare(program, replayed=None, max_memory=1024)
    assert wrap.replays <= 1, wrap.explanation()
    assert not wrap.graphing or "max_memory" in wrap.explanation()


def list_in_itself():
    extra = []
    extra += [extra, extra]
    return extra


def dict_in_itself():
    extra = {}
    extra["self"] = (extra,)
    return extra


def nested(depth):
    extra = [1]
    for _ in range(depth):
        extra = [extra]
    return extra


ENDLESS = {"list": list_in_itself, "dict": dict_in_itself, "deep": lambda: nested(10_000)}


@pytest.mark.parametrize("kind", ENDLESS)
def test_an_argument_without_end_runs_eagerly_with_a_reason(kind):
    def program(wrap):
        fast, extra = wrap(lambda x, extra: small(x)), ENDLESS[kind]()
        return [fast(x, extra) for x in batches()]

    wrap = compare(program, replayed="never")
    assert not wrap.graphing or "argument" in wrap.report.reasons[0].cause


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ENDLESS)
def test_an_argument_without_end_is_an_error_when_strict(kind):
    fast, extra = cg.graphed(lambda x, extra: small(x), strict=True), ENDLESS[kind]()
    with pytest.raises(cg.CaptureError, match="argument"):
        for x in batches():
            fast(x, extra)


def test_an_argument_that_is_deep_but_within_the_limit_is_replayed():
    def program(wrap):
        fast = wrap(lambda x, extra: small(x))
        return [fast(x, nested(50)) for x in batches()]

    compare(program)


def test_a_result_that_contains_itself_is_returned_as_it_is():
    def circular(x):
        result = [small(x)]
        result.append(result)
        return result

    def program(wrap):
        fast = wrap(circular)
        results = [fast(x) for x in batches()]
        return [(result[0], result[1] is result) for result in results]

    compare(program, replayed=None)


def test_state_that_contains_itself_is_watched():
    def program(wrap):
        state = {"scale": 2}
        state["self"] = state
        fast, results = wrap(lambda x: small(x) * state["self"]["scale"]), []
        for state["scale"] in (2, 3):
            with wrap.replaying():
                results += [fast(x) for x in batches()]
        return results

    compare(program)


@pytest.mark.filterwarnings("error")
def test_tensors_on_the_cpu_go_straight_to_the_target():
    model = mlp().cpu()
    fast = cg.graphed(model, strict=True)
    for x in torch.randn(CALLS, 4, WIDTH):
        assert torch.equal(fast(x), model(x))
    report = cg.explain(fast)
    assert (report.calls, report.replays, len(cg.graphs(fast))) == (CALLS, 0, 0)


def test_a_call_with_no_tensor_argument_gives_eagers_results():
    def program(wrap):
        model, x = mlp(), randn(4, WIDTH)
        fast = wrap(lambda: model(x.add_(1)))
        return [fast() for _ in range(CALLS)]

    compare(program)
