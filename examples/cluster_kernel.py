"""Sets the cluster size of a kernel of your own, after it has been captured.

Each block sums one row, and then adds the sums of the other blocks of its cluster by reading their
shared memory. So the cluster size decides how many rows each result covers.
"""

import torch

import torch_cudagraph_ext as cg

SOURCE = """
extern "C" __global__ void cluster_sums(const int* rows, int* sums) {
  __shared__ int row_sum;
  if (threadIdx.x == 0) row_sum = 0;
  __syncthreads();
  atomicAdd(&row_sum, rows[blockIdx.x * blockDim.x + threadIdx.x]);
  __cluster_barrier_arrive();
  __cluster_barrier_wait();

  if (threadIdx.x == 0) {
    int total = 0;
    for (unsigned rank = 0; rank < __clusterSizeInBlocks(); ++rank) {
      total += *static_cast<int*>(__cluster_map_shared_rank(&row_sum, rank));
    }
    sums[blockIdx.x] = total;
  }
  // No block may leave while another still reads its shared memory.
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}
"""
ROWS, WIDTH = 8, 128


def main() -> None:
    rows = torch.randint(10, (ROWS, WIDTH), dtype=torch.int32, device="cuda")
    sums = torch.zeros(ROWS, dtype=torch.int32, device="cuda")
    kernel = torch.cuda._compile_kernel(SOURCE, "cluster_sums")

    graph = cg.Graph("sums")
    with graph.capture():
        kernel(grid=(ROWS, 1, 1), block=(WIDTH, 1, 1), args=[rows, sums])
    nodes = graph.nodes(kernel="cluster_sums")

    for size in (1, 2, 4):
        nodes.set_attribute(cg.KernelNodeAttribute.cluster_dimension(size))
        graph.replay()
        expected = rows.view(ROWS // size, -1).sum(dim=1).repeat_interleave(size)
        assert sums.tolist() == expected.tolist()
        print(f"clusters of {size}: {sums.tolist()}")

    try:
        nodes.set_attribute(cg.KernelNodeAttribute.cluster_dimension(3))
    except cg.GraphError as error:
        print(f"clusters of 3: {error}")


if __name__ == "__main__":
    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0):
        main()
    else:
        print("This example needs a CUDA GPU of compute capability 9.0, and none was found.")
