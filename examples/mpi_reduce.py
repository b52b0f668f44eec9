"""One MPI rank for each GPU, on any number of machines: each sums its share of a series, and MPI adds the sums.

With mpi4py and an MPI:  mpiexec -n 4 python examples/mpi_reduce.py
With no GPU:             CUDALY_SIM=4 mpiexec -n 4 python examples/mpi_reduce.py

Add --cuda-aware if the MPI can read device memory. Otherwise the sums go through pinned memory.
"""

import math
import sys

import numpy as np
from mpi4py import MPI

import cudaly
from cudaly.kernels import In, Out, i32, kernel

TERMS = 10_007  # a prime, so the shares are uneven
THREADS = 256

SOURCE = """
__global__ void add_heights(int n, const double* x, double* sums) {
  for (int i = threadIdx.x; i < n; i += blockDim.x) sums[threadIdx.x] += 4 / (1 + x[i] * x[i]);
}
"""


@kernel(SOURCE)
def add_heights(n: i32, x: In[np.float64], sums: Out[np.float64]) -> None: ...


def add_up(world: MPI.Comm, array: cudaly.DeviceArray[np.float64]) -> None:
    """`using` orders MPI's reads and writes with cudaly's. NCCL would take `stream.handle`, and need no wait."""
    if "--cuda-aware" in sys.argv:
        with cudaly.using(writes=[array]) as stream:
            stream.synchronize()  # MPI knows no streams
            world.Allreduce(MPI.IN_PLACE, [MPI.buffer.fromaddress(array.ptr, array.nbytes), MPI.DOUBLE])
        return
    host = cudaly.pinned_empty(array.shape, np.float64)
    array.copy_to(host)
    with cudaly.using(writes=[host]) as stream:
        stream.synchronize()
        world.Allreduce(MPI.IN_PLACE, host)
    array.copy_from(host)


def main() -> None:
    world = MPI.COMM_WORLD
    cudaly.set_device(cudaly.local_device())

    midpoints = cudaly.to_device((np.arange(world.rank, TERMS, world.size, dtype=np.float64) + 0.5) / TERMS)
    sums = cudaly.zeros(THREADS, np.float64)
    add_heights[1, THREADS](midpoints.size, midpoints, sums)

    add_up(world, sums)
    pi = float(sums.to_numpy().sum()) / TERMS
    # A pickled device can be loaded only where it is visible, so each rank sends a description of its own.
    device = cudaly.current_device()
    reports = world.gather(f"rank {world.rank}: {midpoints.size} terms on {device}, {device.uuid}")
    if not math.isclose(pi, math.pi, rel_tol=1e-9):
        raise SystemExit(f"The sum is {pi}, which is not pi")
    if reports is not None:
        print(*reports, f"pi is {pi:.8f}", sep="\n")


if __name__ == "__main__":
    main()
