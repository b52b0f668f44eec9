"""The tensor cores: instructions by which a warp, or a warpgroup of four, moves and multiplies small matrices."""

from collections.abc import Callable

from cudaly.sim._ptx.barriers import Barrier
from cudaly.sim._ptx.matrices import mma, wgmma, wmma
from cudaly.sim._ptx.operands import Action, Statement

DECODERS: dict[str, Callable[[Statement], Action | Barrier]] = {
    "ldmatrix": mma.load_matrices,
    "stmatrix": mma.store_matrices,
    "movmatrix": mma.transpose,
    "mma": mma.mma,
    "wmma": wmma.wmma,
    "wgmma": wgmma.wgmma,
}
