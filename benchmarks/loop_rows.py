"""The calls that a program's loop is made of, and three whole steps, each beside the same work in torch."""

from benchmarks.libraries import CUDALY, CUPY, TORCH
from benchmarks.work import Row, Target

MEAN_TARGET = 0.8  # for the geometric mean over these rows, against torch
_EACH = Target(1.2, TORCH)
_STAGED = Target(2.5, TORCH)  # the stand-in spares torch the second copy that a real driver makes
_KIB, _MIB = 1 << 10, 1 << 20


def call(
    name: str, ours: str, torchs: str | list[str], cupys: str = "", *, nbytes: int = _KIB, target: Target = _EACH
) -> Row:
    """`array`, `twin`, `remote`, `host` and `pinned` are matrices of floats, `nbytes` each."""
    shape = f"shape = ({nbytes // 64}, 16)"
    return Row(
        name,
        {CUDALY: ours, TORCH: torchs} | ({CUPY: cupys} if cupys else {}),
        target=target,
        setup={
            CUDALY: f"""
                import numpy as np
                from cudaly import *
                from numpy import float16, float32, int32

                {shape}
                stream = Stream()
                array, twin, remote, one = zeros(shape), zeros(shape), zeros(shape, device=other_device), zeros(())
                host, pinned = np.ones(shape, float32), pinned_empty(shape)
                start, end = (stream.record_event(Event(enable_timing=True)) for _ in range(2))
                device = Device(0)
            """,
            TORCH: f"""
                from torch import empty, empty_like, float16, from_dlpack, full, int32, zeros, zeros_like

                {shape}
                array, twin, remote = (zeros(shape, device=each) for each in (device, device, other_device))
                host, pinned, one = torch.ones(shape), empty(shape, pin_memory=True), zeros((), device=device)
                start, end = (stream.record_event(torch.cuda.Event(enable_timing=True)) for _ in range(2))
            """,
            CUPY: f"""
                import numpy as np
                from cupy import asarray, empty, empty_like, float16, float32, full, int32, zeros, zeros_like
                from cupyx import empty_pinned

                {shape}
                array, twin, one = zeros(shape, float32), zeros(shape, float32), zeros((), float32)
                host, pinned = np.ones(shape, float32), empty_pinned(shape, float32)
            """,
        },
    )


def with_tensors(name: str, ours: str, torchs: str) -> Row:
    """cudaly in a process that has torch too."""
    setup = "import torch; tensor = torch.zeros((16, 16), device='cuda')"
    ours_too = "from cudaly import asarray, share_stream; array = cudaly.zeros((16, 16))"
    setups = {CUDALY: f"{setup}; {ours_too}", TORCH: setup}
    return Row(name, {CUDALY: ours, TORCH: torchs}, target=_EACH, setup=setups, imports_torch=True)


def step(name: str, ours: str, torchs: str) -> Row:
    return Row(name, {CUDALY: "step()", TORCH: "step()"}, target=_EACH, setup={CUDALY: ours, TORCH: torchs})


_SERVER = """
        async def serve():
            for _ in range(20):
                await request()

        loop = asyncio.new_event_loop()

        def step():
            loop.run_until_complete(serve())
"""

# In each step, a device copy stands for the computation, since the stand-in runs no kernels.
STEPS = [
    step(
        "step: prefetch a batch on a side stream, and use it",
        """
        pinned, result = cudaly.pinned_empty((16, 64)), cudaly.empty((16, 64))

        def step():
            batch = cudaly.to_device(pinned, stream=stream)
            result.copy_from(batch)
        """,
        """
        pinned, result = torch.empty((16, 64), pin_memory=True), torch.empty((16, 64), device=device)
        main = neutral_current_stream()

        def step():
            with neutral_stream:
                batch = pinned.to(device, non_blocking=True)
            main.wait_stream(neutral_stream)
            batch.record_stream(main)
            result.copy_(batch)
        """,
    ),
    step(
        "step: serve 20 requests under asyncio",
        """
        import asyncio

        question, answer = cudaly.pinned_empty(256), cudaly.pinned_empty(256)

        async def request():
            with stream:
                await cudaly.to_device(question).copy().to_numpy_async(answer)
        """
        + _SERVER,
        """
        import asyncio

        question, answer = torch.empty(256, pin_memory=True), torch.empty(256, pin_memory=True)

        async def request():
            with neutral_stream:
                answer.copy_(question.to(device, non_blocking=True).clone(), non_blocking=True)
            done = neutral_stream.record_event()
            while not done.query():
                await asyncio.sleep(0)
        """
        + _SERVER,
    ),
    step(
        "step: exchange halos between two GPUs",
        """
        upper, lower = (cudaly.zeros((6, 256), device=each) for each in (device, other_device))
        next_upper, next_lower = cudaly.zeros_like(upper[1:-1]), cudaly.zeros_like(lower[1:-1])

        def step():
            upper[1:-1].copy_from(next_upper)
            lower[1:-1].copy_from(next_lower)
            upper[-1].copy_from(lower[1])
            lower[0].copy_from(upper[-2])
        """,
        """
        upper, lower = (torch.zeros((6, 256), device=each) for each in (device, other_device))
        next_upper, next_lower = torch.zeros_like(upper[1:-1]), torch.zeros_like(lower[1:-1])

        def step():
            upper[1:-1].copy_(next_upper)
            lower[1:-1].copy_(next_lower)
            upper[-1].copy_(lower[1])
            lower[0].copy_(upper[-2])
        """,
    ),
]

HOST_COPIES = [
    call("`pinned_empty`", "pinned_empty(shape)", "empty(shape, pin_memory=True)", "empty_pinned(shape, float32)"),
    call("upload 1 KiB, pinned", "array.copy_from(pinned)", "array.copy_(pinned, True)", "array.set(pinned)"),
    call(
        "download 1 KiB, pinned",
        "array.copy_to(pinned)",
        "pinned.copy_(array, True)",
        "array.get(out=pinned, blocking=False)",
    ),
    call("upload 1 KiB, pageable", "array.copy_from(host)", "array.copy_(host)", "array.set(host)"),
    call("download 1 KiB, pageable", "array.copy_to(host)", "host.copy_(array)", "array.get(out=host)"),
    call("upload 64 KiB, pageable", "array.copy_from(host)", "array.copy_(host)", nbytes=64 * _KIB),
    call("download 64 KiB, pageable", "array.copy_to(host)", "host.copy_(array)", nbytes=64 * _KIB),
    call("upload 1 MiB, pageable", "array.copy_from(host)", "array.copy_(host)", nbytes=_MIB, target=_STAGED),
    call("download 1 MiB, pageable", "array.copy_to(host)", "host.copy_(array)", nbytes=_MIB, target=_STAGED),
    call("`to_device` of 1 KiB", "to_device(host)", "host.to(device)", "asarray(host)"),
    call("`to_numpy` of 1 KiB", "array.to_numpy()", "array.cpu().numpy()", "array.get()"),
    call("`item`", "one.item()", "one.item()", "one.item()"),
]

DEVICE_WORK = [
    call("`empty` on another device", "empty(shape, device=other_device)", "empty(shape, device=other_device)"),
    call("`empty_like`", "empty_like(array)", "empty_like(array)", "empty_like(array)"),
    call("`zeros`", "zeros(shape)", "zeros(shape, device=device)", "zeros(shape, float32)"),
    call("`zeros_like`", "zeros_like(array)", "zeros_like(array)", "zeros_like(array)"),
    call("`full`", "full(shape, 1.5, float32)", "full(shape, 1.5, device=device)", "full(shape, 1.5, float32)"),
    call("`fill`", "array.fill(1.5)", "array.fill_(1.5)", "array.fill(1.5)"),
    call("assign to a row", "array[3] = twin[5]", "array[3] = twin[5]", "array[3] = twin[5]"),
    call("`copy`", "array.copy()", "array.clone()", "array.copy()"),
    call("`to` the same GPU", "array.to(device)", "array.to(device, copy=True)"),
    call("`to` another GPU", "array.to(other_device)", "array.to(other_device, copy=True)"),
    call("copy from another GPU", "array.copy_from(remote)", "array.copy_(remote)"),
    call("copy a column", "array[:, 3].copy_from(twin[:, 5])", "array[:, 3].copy_(twin[:, 5])"),
    call("`mT.contiguous()`", "array.mT.contiguous()", "array.mT.contiguous()", "array.T.copy('C')"),
    call("`astype`", "array.astype(float16)", ["array.to(float16)", "array.half()"], "array.astype(float16)"),
    call("`record_stream`", "array.record_stream(stream)", "array.record_stream(stream)"),
    call("`elapsed_time`", "start.elapsed_time(end)", "start.elapsed_time(end)"),
    call("wait on an idle device", "device.synchronize()", "torch.cuda.synchronize(device)", "device.synchronize()"),
]

VIEWS = [
    call("`shape`", "array.shape", "array.shape", "array.shape"),
    call("`dtype`", "array.dtype", "array.dtype", "array.dtype"),
    call("`data_ptr()`", "array.data_ptr()", "array.data_ptr()", "array.data.ptr"),
    call("index", "array[3]", "array[3]", "array[3]"),
    call("slice", "array[:8]", "array[:8]", "array[:8]"),
    call("`reshape`", "array.reshape(-1, 8)", "array.view(-1, 8)", "array.reshape(-1, 8)"),
    call("`transpose`", "array.transpose(1, 0)", "array.permute(1, 0)", "array.transpose(1, 0)"),
    call("`view`", "array.view(int32)", "array.view(int32)", "array.view(int32)"),
]

INTEROP = [
    with_tensors("`asarray` of a tensor", "asarray(tensor)", "torch.from_dlpack(tensor)"),
    with_tensors("`torch.from_dlpack` of an array", "torch.from_dlpack(array)", "torch.from_dlpack(tensor)"),
    with_tensors("`share_stream`", "with share_stream(stream): pass", "with torch.cuda.stream(stream): pass"),
]

GROUPS = {
    "Whole steps": STEPS,
    "Copies to and from the host": HOST_COPIES,
    "New arrays, fills and copies on the GPU": DEVICE_WORK,
    "Views and attributes": VIEWS,
    "Exchange with torch": INTEROP,
}
LOOP_ROWS = [row for rows in GROUPS.values() for row in rows]
