"""Pictures: their layout and text on plain data, and the picture of a real graph."""

import dataclasses
import shutil
import struct
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from graph_samples import captured_net
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._pictures import dot as pictures
from torch_cudagraph_ext._pictures.layout import MAX_BOXES, NodeFacts, lay_out

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")


def chain(labels):
    """Nodes in a row, from tuples of work, module and region."""
    return [
        NodeFacts(i, *label, dependencies=(i - 1,) if i else ()) for i, label in enumerate(labels)
    ]


def transformer(layers=30):
    parts = ["norm", "attention.query", "attention.key", "attention", "mlp.up", "mlp.down"]
    return chain(
        (f"aten::op{step}", f"layers.{layer}.{part}")
        for layer in range(layers)
        for part in parts
        for step in range(6)
    )


def flat(count=1000):
    return chain((f"aten::op{i % 3}",) for i in range(count))


@st.composite
def graphs(draw):
    random = draw(st.randoms(use_true_random=True))
    nodes, module, region = [], [], ""
    for i in range(draw(st.integers(1, 300))):
        if random.random() < 0.4:
            module = [*module[: random.randint(0, 4)], random.choice("abc")][: random.randint(0, 5)]
        if random.random() < 0.03:
            region = random.choice(["", "update"])
        sources = {max(0, i - random.randint(1, 8)) for _ in range(random.randint(0, 3))} - {i}
        labels = random.choice("xyz"), ".".join(module), region
        nodes.append(NodeFacts(i, *labels, tuple(sources), enabled=random.random() < 0.95))
    return nodes


def graph_of_copies(name="copies"):
    """All that a picture reads from a graph that has no kernels."""
    node = {"kind": "memcpy", "op": "aten::copy_", "module": "", "region": "", "enabled": True}
    return SimpleNamespace(
        name=name, nodes=lambda: [SimpleNamespace(index=0, dependencies=[], **node)]
    )


def texts_in(svg):
    root = ElementTree.fromstring(svg)
    return [text.text for text in root.iter("{http://www.w3.org/2000/svg}text")]


def path_of(box):
    return ".".join(span.name for span in (*box.frames, box.span) if span.name)


def line_with(text, dot):
    (line,) = [line for line in dot.splitlines() if text in line]
    return line


def test_an_operators_nodes_share_a_box_but_independent_operators_do_not():
    nodes = [*chain([("aten::conv2d",)] * 3), NodeFacts(3, "aten::conv2d", dependencies=(0,))]
    assert [len(box.span.nodes) for box in lay_out(nodes).boxes] == [3, 1]


def test_operators_are_framed_by_nested_module_and_region():
    nodes = chain([("a", "block.x"), ("b", "block.x"), ("c", "block.y"), ("d", "", "update")])
    frames = [[frame.name for frame in box.frames] for box in lay_out(nodes).boxes]
    assert frames == [["block", "x"], ["block", "x"], ["block"], ["update"]]


def test_a_large_model_shows_its_first_layer_open_and_the_others_folded():
    boxes = lay_out(transformer()).boxes
    paths = [path_of(box) for box in boxes]
    assert len(boxes) <= MAX_BOXES
    assert "layers.0.attention.query" in paths
    assert paths[-29:] == [f"layers.{layer}" for layer in range(1, 30)]


def test_a_disabled_module_deep_in_a_large_model_is_not_folded_away():
    nodes = [
        dataclasses.replace(node, enabled=node.module != "layers.17.mlp.up")
        for node in transformer()
    ]
    grey = [box for box in lay_out(nodes).boxes if not any(n.enabled for n in box.span.nodes)]
    assert {path_of(box) for box in grey} == {"layers.17.mlp.up"}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(graphs(), st.integers(1, MAX_BOXES))
def test_every_node_is_in_one_box_and_every_dependency_is_a_path(nodes, budget):
    layout = lay_out(nodes, budget)
    assert len(layout.boxes) <= budget
    assert [node for box in layout.boxes for node in box.span.nodes] == nodes
    box_of = [i for i, box in enumerate(layout.boxes) for _ in box.span.nodes]
    needed = {(box_of[source], box_of[n.index]) for n in nodes for source in n.dependencies}
    assert set(layout.arrows) <= needed
    reached = [{i} for i in range(len(layout.boxes))]
    for source, target in sorted(layout.arrows):
        assert source < target
        reached[target] |= reached[source]
    assert all(source in reached[target] for source, target in needed)


def test_disabled_nodes_are_grey_and_each_priority_has_a_colour():
    nodes = [NodeFacts(i, f"urgent{i}", priority=-i) for i in range(6)]
    dot = pictures.dot_text("g", [*nodes, NodeFacts(6, "off", enabled=False)])
    colours = [line_with(f"urgent{i}", dot).split("fillcolor=")[1] for i in range(6)]
    assert len(set(colours)) == 6
    assert "priority -5" in line_with("urgent5", dot)
    assert 'fillcolor="#d9d9d9"' in line_with("off\\ndisabled", dot)


@needs_dot
@pytest.mark.parametrize("nodes", [transformer(), flat(), flat(40_000)], ids=len)
def test_a_large_graph_fits_a_screen_or_two_and_is_no_strip(nodes):
    png = pictures._render(pictures.dot_text("large", nodes), "png")
    width, height = struct.unpack(">II", png[16:24])
    assert max(width, height) < 2600
    assert 0.5 < width / height < 2


@needs_dot
@settings(max_examples=15, deadline=None, derandomize=True)
@given(graphs())
def test_graphviz_draws_any_graph(nodes):
    assert "any" in texts_in(pictures._render(pictures.dot_text("any", nodes), "svg"))


@needs_dot
@pytest.mark.parametrize(
    "name",
    ['a "b"', '"]; x -> y; "', "{a|b}", "end\\", r"\N\l", "<b>x</b>", "&lt; &x;", "слой", "a\nb\0"],
    ids=ascii,
)
def test_names_stay_text(name):
    nodes = chain([(name, name, name), ("other", name, name)])
    texts = texts_in(pictures._render(pictures.dot_text(name, nodes), "svg"))
    shown = name.replace("\n", r"\n").replace("\0", r"\x00")
    assert sorted(texts) == sorted([shown, shown, shown, f"region {shown}", "other", "2 nodes"])


@needs_dot
def test_an_empty_graph_is_drawn_as_its_title():
    assert texts_in(pictures._render(pictures.dot_text("g", []), "svg")) == ["g", "0 nodes"]


@needs_dot
@pytest.mark.parametrize(
    ("name", "start"), [("a.svg", b"<?xml"), ("a.PNG", b"\x89PNG"), ("-a b.pdf", b"%PDF")]
)
def test_the_suffix_chooses_the_format(name, start, tmp_path):
    pictures.draw(graph_of_copies(), str(tmp_path / name))
    assert (tmp_path / name).read_bytes().startswith(start)


@needs_dot
def test_an_unknown_format_is_named_and_the_file_is_left_alone(tmp_path):
    file = tmp_path / "notes.docx"
    file.write_text("mine")
    with pytest.raises(cg.GraphError, match="docx"):
        pictures.draw(graph_of_copies(), file)
    assert file.read_text() == "mine"


def test_a_name_without_a_suffix_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\.svg"):
        pictures.draw(graph_of_copies(), tmp_path / "picture")


def test_without_graphviz_only_dot_files_are_drawn(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    graph = graph_of_copies()
    pictures.draw(graph, tmp_path / "a.dot")
    assert (tmp_path / "a.dot").read_text() == pictures.to_dot(graph)
    with pytest.raises(cg.GraphError, match="Install Graphviz"):
        pictures.draw(graph, tmp_path / "a.svg")
    assert "Install Graphviz" in pictures.mimebundle(graph)["text/plain"]


@needs_dot
def test_a_notebook_gets_an_image():
    assert "aten::copy_" in texts_in(pictures.mimebundle(graph_of_copies())["image/svg+xml"])


@pytest.mark.gpu
def test_a_real_graph_shows_its_modules_toggles_and_priorities(tmp_path):
    graph = captured_net("pictured").graph
    graph.nodes(module="side").set_enabled(False)
    graph.nodes(module="encoder.1").set_attribute(cg.KernelNodeAttribute.priority(-1))
    dot = graph.to_dot()
    assert 'label="encoder"' in dot
    assert "disabled" in line_with("side", dot)
    assert "priority -1" in line_with("aten::tanh", dot)
    graph.draw(tmp_path / "net.dot")
    assert (tmp_path / "net.dot").read_text() == dot
    assert "pictured" in graph._repr_mimebundle_()["text/plain"]
