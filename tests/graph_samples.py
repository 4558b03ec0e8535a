"""Small graphs and kernels for the tests of `Graph`, and the driver's own view of them."""

import contextlib
import ctypes
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torch_cudagraph_ext as cg

USE_NODE_PRIORITY = 8
KERNELS = {
    "cluster_shape": """
        extern "C" __global__ void cluster_shape(int* shape) {
        #if __CUDA_ARCH__ >= 900
          const dim3 blocks = __clusterDim();
          shape[0] = blocks.x, shape[1] = blocks.y, shape[2] = blocks.z;
        #endif
        }""",
    "pause": """
        extern "C" __global__ void pause(int microseconds) {
          unsigned long long start, now;
          asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
          do {
            asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
          } while (now - start < 1000ull * microseconds);
        }""",
    "fault": 'extern "C" __global__ void fault() { __trap(); }',
}


class Net(nn.Module):
    """Nothing reads the results of `head` and `side`, and both read the encoder's."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
        self.head = nn.Linear(16, 8)
        self.side = nn.Sigmoid()

    def forward(self, x):
        hidden = self.encoder(x)
        return self.head(hidden), self.side(hidden)


def capture(block, name=None, **options):
    graph = cg.Graph(name, **options)
    with graph.capture():
        block()
    return graph


@torch.no_grad()
def captured_net(name=None):
    model, x = Net().cuda(), torch.randn(4, 16, device="cuda")
    model(x)
    graph = cg.Graph(name)
    with graph.capture():
        outputs = model(x)
    return SimpleNamespace(graph=graph, model=model, x=x, outputs=outputs)


class Counters:
    """A graph with one kernel in each of the regions "a" and "b", which adds to its counter."""

    def __init__(self, name=None):
        self.a, self.b = zeros(), zeros()
        self.graph = cg.Graph(name)
        self.capture()

    def capture(self, step=1, extra=False):
        """With `extra`, a third kernel comes first, so that the graph has another shape."""
        with self.graph.capture():
            if extra:
                self.a.mul_(1)
            with cg.region("a"):
                self.a.add_(step)
            with cg.region("b"):
                self.b.add_(step)

    def replay(self, graph=None):
        """What one replay adds to the two counters."""
        self.a.zero_(), self.b.zero_()
        (self.graph if graph is None else graph).replay()
        return self.a.item(), self.b.item()


def zeros(count=1):
    return torch.zeros(count, device="cuda")


@functools.cache
def kernel(name):
    torch.cuda.synchronize()  # The module is loaded into the current context, so there must be one.
    return torch.cuda._compile_kernel(KERNELS[name], name)


def cluster_probe(grid=(8, 4, 2), name=None):
    """A graph whose one kernel writes the shape of its cluster to `shape`."""
    shape = torch.zeros(3, dtype=torch.int32, device="cuda")
    block = functools.partial(kernel("cluster_shape"), grid, (32, 1, 1), [shape], shared_mem=64)
    return SimpleNamespace(graph=capture(block, name), shape=shape, block=block)


def paused(milliseconds):
    """A graph that takes at least so long."""
    return capture(functools.partial(kernel("pause"), args=[1000 * milliseconds]))


def require_clusters():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs compute capability 9.0")


@functools.cache
def libcuda():
    return ctypes.CDLL("libcuda.so.1")


def driver(function, *arguments):
    """Calls the CUDA driver. A Python int is passed as a handle, a pointer or a size."""
    wide = [ctypes.c_void_p(value) if isinstance(value, int) else value for value in arguments]
    status = getattr(libcuda(), function)(*wide)
    assert status == 0, f"{function} returned {status}"


def driver_nodes(graph):
    """Every node's handle, the hidden ones too."""
    raw, count = graph.raw_cuda_graph(), ctypes.c_size_t()
    driver("cuGraphGetNodes", raw, None, ctypes.byref(count))
    handles = (ctypes.c_void_p * count.value)()
    driver("cuGraphGetNodes", raw, handles, ctypes.byref(count))
    return list(handles)


def driver_attributes(graph, kind):
    """The first three words of an attribute, for every kernel node."""
    values = []
    for handle in driver_nodes(graph):
        node_type, value = ctypes.c_int(), (ctypes.c_int * 16)()
        driver("cuGraphNodeGetType", handle, ctypes.byref(node_type))
        if node_type.value == 0:
            driver("cuGraphKernelNodeGetAttribute", handle, ctypes.c_int(kind.value), value)
            values.append(tuple(value[:3]))
    return values


def executable_flags(graph):
    """The driver does not report the flag for priorities; the benchmark shows its effect."""
    return graph.nodes()[0].state().flags


def priorities(nodes):
    kernels = [node for node in nodes if node.kind == "kernel"]
    return [node.attribute(cg.AttributeKind.PRIORITY).int_value for node in kernels]


@contextlib.contextmanager
def scrambled():
    """Makes overlap choose the most reordered order that it allows."""
    cg._C._scramble_overlap(True)
    try:
        yield
    finally:
        cg._C._scramble_overlap(False)
