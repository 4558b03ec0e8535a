"""The benchmark's tables and chart, which need no GPU."""

import pytest

from benchmarks import command, report, results
from benchmarks.chart import chart


def run_of(**workloads):
    rows = {
        name: {"peers": {peer: {"us": us} for peer, us in times.items()}}
        for name, times in workloads.items()
    }
    return {"command": "python -m benchmarks", "machine": {"gpu": "a GPU"}, "rows": rows}


def test_the_table_gives_ratios_and_their_geometric_mean():
    run = run_of(a={"by_hand": 100, "wrapped": 25}, b={"by_hand": 2000, "wrapped": 2000})
    lines = report.markdown([run]).splitlines()
    assert "| workload | wrapped / by hand |" in lines
    assert "| a | 0.250 |" in lines
    assert "| geometric mean | 0.500 |" in lines
    assert "| b | 2,000 | 2,000 |" in lines


def test_no_ratio_spans_two_runs():
    fast_machine = run_of(a={"by_hand": 100, "wrapped": 80})
    slow_machine = run_of(a={"by_hand": 200, "reduce_overhead": 100})
    runs = [fast_machine, slow_machine]
    assert report.ratio(runs, "a", "by_hand", "reduce_overhead") == 2
    assert report.ratio(runs, "a", "wrapped", "reduce_overhead") is None


def test_the_chart_has_a_bar_for_each_peer_that_ran(tmp_path):
    runs = [
        run_of(a={"by_hand": 100, "wrapped": 80}),
        run_of(a={"by_hand": 200, "reduce_overhead": 100}),
    ]
    figure = chart(runs)
    bars = {bars.get_label(): list(bars.datavalues) for bars in figure.axes[0].containers}
    assert bars == {"by hand": [1], "wrapped": [1.25], "reduce-overhead": [2]}
    assert len(chart([run_of(a=dict.fromkeys(report.PEERS, 1))]).axes[0].containers) == len(
        report.PEERS
    )
    figure.savefig(tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("verdict", "replayed", "is_fault"),
    [
        ("equal", 50, False),
        ("within spread", 50, False),
        ("different", 50, True),
        ("equal", 49, True),
    ],
)
def test_a_wrong_result_or_an_eager_call_is_a_fault(verdict, replayed, is_fault):
    run = run_of(a={"wrapped": 1})
    check = {"verdict": verdict, "calls": 50, "replayed": replayed, "difference": 1, "spread": 1}
    run["rows"]["a"]["peers"]["wrapped"]["checks"] = {"fresh inputs": check}
    assert ("FAILED a, wrapped" in report.markdown([run])) == is_fault


def test_text_cannot_break_out_of_its_cell():
    assert results.cell("a | b\nc") == "a \\| b c"


def test_names_are_chosen_in_any_case_and_a_wrong_one_lists_the_choices():
    assert command.choose(["By-Hand,EAGER"], report.PEERS, "peer") == ["eager", "by_hand"]
    with pytest.raises(SystemExit, match=r"no peer matches 'by_foot'.*by_hand"):
        command.choose(["by_foot"], report.PEERS, "peer")


def test_a_file_that_holds_no_run_is_refused(tmp_path):
    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(SystemExit, match="not the JSON file of a benchmark run"):
        results.load(tmp_path / "other.json")
