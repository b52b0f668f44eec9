"""Making tensor maps, which kernels take as parameters."""

import ctypes
import struct

from cudaly.sim._api.entry import Current, UInt, entry, read_struct
from cudaly.sim._base.console import explain
from cudaly.sim._base.status import DriverError, Status, require
from cudaly.sim._state.driver import Caller

_ELEMENT_CODES = 0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 8, 11, 12  # PTX's, by CUtensorMapDataType


@entry("cuTensorMapEncodeTiled")
def encode_tiled(
    caller: Caller,
    context: Current,
    target: int,
    element: UInt,
    rank: UInt,
    address: int,
    shape_at: int,
    strides_at: int,
    box_at: int,
    steps_at: int,
    interleave: UInt,
    swizzle: UInt,
    promotion: UInt,
    fill: UInt,
) -> None:
    from cudaly.sim._ptx import tensor_maps

    require(target and element < len(_ELEMENT_CODES) and 0 < rank <= tensor_maps.MAX_RANK)
    require(interleave < 3 and swizzle < 4 and promotion < 4 and fill < 2)
    shape = read_struct(struct.Struct(f"{rank}Q"), shape_at)
    strides = read_struct(struct.Struct(f"{rank - 1}Q"), strides_at) if rank > 1 else ()
    box, steps = (read_struct(struct.Struct(f"{rank}I"), each) for each in (box_at, steps_at))
    for values, lowest, highest in (shape, 1, 2**32), (strides, 0, 2**40 - 1), (box, 1, 256), (steps, 1, 8):
        require(all(lowest <= each <= highest for each in values))
    data = tensor_maps.encode(
        global_address=[address],
        global_dim=[min(each, 2**32 - 1) for each in shape],  # no box reaches that far
        global_stride=strides,
        box_dim=box,
        element_stride=steps,
        rank=[rank - 1],
        elemtype=[_ELEMENT_CODES[element]],
        interleave_layout=[interleave],
        swizzle_mode=[swizzle],
        fill_mode=[fill],
    )
    try:
        tensor_maps.TensorMap.decode(data)
    except ValueError:
        raise DriverError(Status.INVALID_VALUE) from None
    except NotImplementedError as error:
        explain(f"cuTensorMapEncodeTiled: {error}.")
        raise DriverError(Status.NOT_SUPPORTED) from None
    ctypes.memmove(target, data, len(data))
