"""The driver's DOT dump and its sixteen flags."""

import ctypes

import pytest
import torch
from graph_samples import Counters, driver, zeros

import torch_cudagraph_ext as cg

FLAGS = [
    "verbose",
    "runtime_types",
    "kernel_node_params",
    "memcpy_node_params",
    "memset_node_params",
    "host_node_params",
    "event_node_params",
    "ext_semas_signal_node_params",
    "ext_semas_wait_node_params",
    "kernel_node_attributes",
    "handles",
    "mem_alloc_node_params",
    "mem_free_node_params",
    "batch_mem_op_node_params",
    "extra_topo_info",
    "conditional_node_params",
]


@pytest.mark.parametrize(("bit", "flag"), list(enumerate(FLAGS)))
def test_each_flag_is_its_bit(bit, flag):
    options = cg.DebugPrintOptions(**{flag: True})
    assert options.flags == 1 << bit
    assert [name for name in FLAGS if getattr(options, name)] == [flag]


def test_flags_start_off_and_combine():
    assert cg.DebugPrintOptions().flags == 0
    assert cg.DebugPrintOptions(**dict.fromkeys(FLAGS, True)).flags == 0xFFFF


def test_an_unknown_flag_is_refused():
    with pytest.raises(TypeError, match="verbos"):
        cg.DebugPrintOptions(verbos=True)


@pytest.fixture
def varied():
    """A graph with six kinds of node."""
    a, b, event = zeros(64), zeros(64), torch.cuda.Event(external=True)
    graph = cg.Graph()
    with graph.capture():
        stream = torch.cuda.current_stream().cuda_stream
        a.add_(1)
        b.copy_(a)
        driver("cuMemsetD32Async", a.data_ptr(), ctypes.c_uint(0), a.numel(), stream)
        driver("cuLaunchHostFunc", stream, ctypes.CDLL(None).getpid, None)
        event.record()
        driver("cuStreamWriteValue32_v2", stream, b.data_ptr(), ctypes.c_uint(0), ctypes.c_uint(0))
    yield graph


@pytest.mark.gpu
def test_nodes_of_every_kind_are_listed_and_only_some_can_be_disabled(varied):
    nodes = varied.nodes()
    assert [node.kind for node in nodes][:4] == ["kernel", "memcpy", "memset", "host"]
    assert len({node.kind for node in nodes}) == 6
    with pytest.raises(cg.GraphError, match="host"):
        nodes.set_enabled(False)
    assert all(node.enabled for node in nodes)
    assert "host" in varied.to_dot()


@pytest.mark.gpu
def test_each_flag_gives_what_the_driver_prints_for_its_bit(varied, tmp_path):
    ours, theirs = tmp_path / "ours.dot", tmp_path / "theirs.dot"
    varied.debug_dot_print(ours)
    plain, changed = ours.read_text(), set()
    for bit, flag in enumerate(FLAGS):
        varied.debug_dot_print(ours, cg.DebugPrintOptions(**{flag: True}))
        raw = varied.raw_cuda_graph()
        driver("cuGraphDebugDotPrint", raw, bytes(theirs), ctypes.c_uint(1 << bit))
        assert ours.read_text() == theirs.read_text(), flag
        if ours.read_text() != plain:
            changed.add(flag)
    parameters = {f"{kind}_node_params" for kind in ("kernel", "memcpy", "memset")}
    assert changed >= {"verbose", "kernel_node_attributes", "handles", *parameters}


@pytest.mark.gpu
def test_the_dump_shows_an_attribute_as_soon_as_it_is_set(tmp_path):
    counters, file = Counters(), tmp_path / "step.dot"
    counters.graph.nodes(region="a").set_attribute(cg.KernelNodeAttribute.priority(-1))
    counters.graph.debug_dot_print(str(file), cg.DebugPrintOptions(verbose=True))
    assert "priority | -1" in file.read_text()


@pytest.mark.gpu
def test_a_dump_into_a_missing_folder_names_the_path(tmp_path):
    with pytest.raises(cg.GraphError, match="absent"):
        Counters().graph.debug_dot_print(tmp_path / "absent" / "step.dot")
