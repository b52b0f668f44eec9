"""Solves Poisson's equation on a square by conjugate gradients, on all GPUs, with no step that waits for one.

Each device has some of the rows. Its part of the search direction has a border for the stencil, which holds zeros or
its neighbours' edge rows, so the other kernels take the interior as a strided view. `all_reduce` adds up the inner
products, which stay on the devices. The stencil's weights are in constant memory, and the geometry is a struct.

It needs NVRTC. With no GPU: CUDALY_SIM=4 python examples/conjugate_gradient.py
"""

from itertools import pairwise

import numpy as np

import cudaly
from cudaly.kernels import In, Out, StridedIn, StridedOut, f64, i32, kernel, struct

SOURCE = """
#include <cudaly/strided.cuh>
using cudaly::Strided;

struct Grid { int rows, side; double spacing; };
__constant__ double stencil[3][3];

__device__ int thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void laplacian(Grid grid, const double* bordered, double* out) {
  int row = thread() / grid.side, column = thread() % grid.side;
  if (row >= grid.rows) return;
  double sum = 0;
  for (int i = 0; i < 3; ++i)
    for (int j = 0; j < 3; ++j) sum += stencil[i][j] * bordered[(row + i) * (grid.side + 2) + column + j];
  out[thread()] = sum / (grid.spacing * grid.spacing);
}

__global__ void dot(Strided<const double, 2> x, Strided<const double, 2> y, double* total) {
  int row = thread() / x.shape[1], column = thread() % x.shape[1];
  double sum = thread() < x.size() ? x(row, column) * y(row, column) : 0;
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(0xffffffff, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}

// out = x + sign * (top / bottom) * y
__global__ void add(Strided<double, 2> out, Strided<const double, 2> x, double sign, const double* top,
                    const double* bottom, Strided<const double, 2> y) {
  int row = thread() / x.shape[1], column = thread() % x.shape[1];
  if (thread() < x.size()) out(row, column) = x(row, column) + sign * *top / *bottom * y(row, column);
}
"""
F = np.float64
Arrays = list[cudaly.DeviceArray[F]]  # one on each device
SIDE, STEPS = 8, 24
STENCIL = np.array([[0, -1, 0], [-1, 4, -1], [0, -1, 0]], F)


@struct
class Grid:
    rows: i32
    side: i32
    spacing: f64


@kernel(SOURCE)
def laplacian(grid: Grid, bordered: In[F], out: Out[F]) -> None: ...


@kernel(SOURCE)
def dot(x: StridedIn[F], y: StridedIn[F], total: Out[F]) -> None: ...


@kernel(SOURCE)
def add(out: StridedOut[F], x: StridedIn[F], sign: f64, top: In[F], bottom: In[F], y: StridedIn[F]) -> None: ...


def inner(xs: Arrays, ys: Arrays) -> Arrays:
    totals = [cudaly.zeros(1, F, device=x.device) for x in xs]
    for x, y, total in zip(xs, ys, totals, strict=True):
        dot.over(x.size)(x, y, total)
    cudaly.all_reduce(totals)
    return totals


def update(outs: Arrays, xs: Arrays, sign: float, tops: Arrays, bottoms: Arrays, ys: Arrays) -> None:
    for out, x, top, bottom, y in zip(outs, xs, tops, bottoms, ys, strict=True):
        add.over(out.size)(out, x, sign, top, bottom, y)


def apply_stencil(bordered: Arrays, images: Arrays) -> None:
    for upper, lower in pairwise(bordered):
        upper[-1].copy_from(lower[1])
        lower[0].copy_from(upper[-2])
    for part, image in zip(bordered, images, strict=True):
        laplacian.over(image.size)(Grid(len(image), SIDE, 1 / (SIDE + 1)), part, image)


def solve(residual: Arrays) -> Arrays:
    solution, image = [cudaly.zeros_like(part) for part in residual], [cudaly.empty_like(part) for part in residual]
    bordered = [cudaly.zeros((len(part) + 2, SIDE + 2), F, device=part.device) for part in residual]
    direction = [part[1:-1, 1:-1] for part in bordered]
    for target, part in zip(direction, residual, strict=True):
        target.copy_from(part)
        laplacian.variable("stencil", F, part.device).copy_from(STENCIL.ravel())
    norm = inner(residual, residual)
    for _ in range(STEPS):
        apply_stencil(bordered, image)
        curvature = inner(direction, image)
        update(solution, solution, 1, norm, curvature, direction)
        update(residual, residual, -1, norm, curvature, image)
        previous, norm = norm, inner(residual, residual)
        update(direction, residual, 1, norm, previous, direction)
    return solution


def main() -> None:
    load = np.random.default_rng(0).random((SIDE, SIDE))
    solution = solve(cudaly.scatter(load, cudaly.devices()[:SIDE]))

    line = (2 * np.eye(SIDE) - np.eye(SIDE, k=1) - np.eye(SIDE, k=-1)) * (SIDE + 1) ** 2
    expected = np.linalg.solve(np.kron(line, np.eye(SIDE)) + np.kron(np.eye(SIDE), line), load.ravel())
    np.testing.assert_allclose(cudaly.gather(solution, 0).to_numpy().ravel(), expected, rtol=1e-6)
    for part in solution:
        print(f"{part.device}: after {STEPS} steps, {len(part)} rows agree with NumPy's direct solution")


if __name__ == "__main__":
    main()
