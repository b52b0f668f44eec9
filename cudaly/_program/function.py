"""A kernel that is loaded on one device, with the limits of its launches."""

import math
import struct

from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.devices.device import device_at
from cudaly._core.sync.capture import hold_in_graph, log_operation, open_captures
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._core.sync.waiting import printing_contexts
from cudaly._driver import calls, kernels
from cudaly._memory import ordering
from cudaly._memory.region import Region
from cudaly._program import mirrors
from cudaly._program.launch_config import LaunchConfig
from cudaly._program.mirrors import Mirror

_open_captures = open_captures
_ONE_SLOT_EACH = struct.pack("512H", *range(512))
_FIRST_WITH_CLUSTERS = (9, 0)
_MAX_PORTABLE_CLUSTER = 8


class Function:
    """`owner` keeps the code loaded. `prints` says whether the code may call printf."""

    def __init__(self, name: str, handle: int, context: Context, owner: object, prints: bool) -> None:
        properties = device_at(context.index).properties
        self.name = name
        self.handle = handle
        self.context = context
        self.owner = owner
        self.prints = prints
        if prints:
            printing_contexts.add(context)
        self.reads: list[Region] = []
        self.writes: list[Region] = []
        self.mirrors: list[Mirror] = []
        self._best_blocks: dict[int, int] = {}  # by shared memory
        threads, static_shared = self.attributes("MAX_THREADS_PER_BLOCK", "SHARED_SIZE_BYTES")
        self.max_threads = threads or properties.max_threads_per_block
        self.max_shared = properties.max_shared_memory_per_block_optin - static_shared
        self.allowed_shared = properties.max_shared_memory_per_block - static_shared  # without opting in to more
        self.largest = LaunchConfig.__new__(LaunchConfig)
        self.largest.measure(properties.max_grid_dim, properties.max_block_dim, 0)

    def __str__(self) -> str:
        return f"kernel {self.name!r} on {self.context}"

    def join(self, module: object, reads: list[Region], writes: list[Region], mirrored: list[Mirror]) -> None:
        """Keep `module` alive, and have each launch count as reading and writing these variables of it."""
        self.owner, self.reads, self.writes, self.mirrors = module, reads, writes, mirrored

    def attributes(self, *names: str) -> list[int]:
        with ContextGuard(self.context):
            return kernels.attributes(self, self.handle, self.context.index, *names)

    def active_blocks(self, config: LaunchConfig) -> int:
        """How many of its blocks fit on one multiprocessor at once."""
        if not self._fits(config):
            self._make_fit(config)
        with ContextGuard(self.context):
            threads = config.block_x * config.block_y * config.block_z
            return kernels.active_blocks(self, self.handle, threads, config.shared_memory)

    def config_over(self, threads: int, shared_memory: int) -> LaunchConfig:
        """At least so many threads, in blocks of the size that fills a multiprocessor best."""
        config = LaunchConfig.__new__(LaunchConfig)
        block = self._best_blocks.get(shared_memory)
        if block is None:
            config.measure(1, 1, shared_memory)
            self._make_fit(config)
            with ContextGuard(self.context):
                block = self._best_blocks[shared_memory] = kernels.best_block(self, self.handle, shared_memory) or 1
        grid = (threads + block - 1) // block
        if grid > self.largest.grid_x:
            raise ValueError(f"Cannot launch {self} over {threads} threads: no grid has so many. Loop in the kernel.")
        config.measure(grid, block, shared_memory)
        return config

    def run(self, stream: StreamHandle, grid: object, block: object, slots: bytearray, regions: list[Region]) -> None:
        """`launch` for the built-in kernels, which write the last region. Only the last parameter may pass one slot."""
        config = LaunchConfig.__new__(LaunchConfig)
        config.measure(grid, block, 0)
        self.launch(stream, config, slots, _ONE_SLOT_EACH[: len(slots) // 4], regions, len(regions) - 1)

    def launch(
        self,
        stream: StreamHandle,
        config: LaunchConfig,
        slots: bytearray,
        starts: bytes,
        regions: list[Region],
        reads: int,
    ) -> None:
        """Queue the kernel, with parameters as `calls.launch` takes them. It reads the first `reads` regions."""
        if config.attributes is not None or not self._fits(config):
            self._make_fit(config)
            self._check_attributes(config)
        if not (config.grid_x and config.grid_y and config.grid_z):
            return
        if self.reads or self.writes:
            if self.mirrors:
                mirrors.check_arguments(self, self.mirrors, regions, reads)
            regions, reads = self.reads + regions + self.writes, len(self.reads) + reads
        previous = ordering.begin(stream, regions, reads)
        try:
            if self.mirrors:
                mirrors.fill(self, self.mirrors, stream.value)
            if config.attributes is None:
                calls.launch(
                    self, self.handle, config.grid_x, config.grid_y, config.grid_z,
                    config.block_x, config.block_y, config.block_z, config.shared_memory, stream.value, slots, starts,
                )  # fmt: skip
            else:
                sizes = *config.grid(), *config.block(), config.shared_memory
                kernels.launch_with_attributes(
                    self, self.handle, sizes, stream.value, slots, starts, *config.attributes
                )
            if self.mirrors:
                mirrors.copy_back(self, self.mirrors, stream.value)
        finally:
            ordering.end(stream, regions, reads, previous)
        if _open_captures:
            hold_in_graph(self)
            action = f"{self} over {config.grid()} blocks of {config.block()}"
            log_operation(action, config.shared_memory, config.attributes, bytes(slots))
        if self.prints:
            stream.timeline().has_printed = True

    def _fits(self, config: LaunchConfig) -> bool:
        largest = self.largest
        return (
            config.grid_x <= largest.grid_x
            and config.grid_y <= largest.grid_y
            and config.grid_z <= largest.grid_z
            and config.block_x <= largest.block_x
            and config.block_y <= largest.block_y
            and config.block_z <= largest.block_z
            and config.block_x * config.block_y * config.block_z <= self.max_threads
            and config.shared_memory <= self.allowed_shared
        )

    def _make_fit(self, config: LaunchConfig) -> None:
        """Raise an error for the limit that `config` exceeds. If it only needs more shared memory, opt in to that."""
        for name, given, limit in (
            ("grid", config.grid(), self.largest.grid()),
            ("block", config.block(), self.largest.block()),
        ):
            if given[0] > limit[0] or given[1] > limit[1] or given[2] > limit[2]:
                raise ValueError(f"Cannot launch {self}: {name} is {given}, and can be at most {limit}.")
        threads = config.block_x * config.block_y * config.block_z
        if threads > self.max_threads:
            raise ValueError(
                f"Cannot launch {self}: block {config.block()} has {threads} threads, and can have at most "
                f"{self.max_threads}."
            )
        if config.shared_memory > self.max_shared:
            raise ValueError(
                f"Cannot launch {self}: shared_memory is {config.shared_memory}, and can be at most {self.max_shared}."
            )
        if config.shared_memory > self.allowed_shared:
            self._set("MAX_DYNAMIC_SHARED_SIZE_BYTES", self.max_shared)
            self.allowed_shared = self.max_shared

    def _check_attributes(self, config: LaunchConfig) -> None:
        """The driver would refuse these too, but in a capture only by invalidating it."""
        if config.attributes is None:
            return
        is_cooperative, cluster = config.attributes
        device = device_at(self.context.index)
        if cluster is not None and device.compute_capability < _FIRST_WITH_CLUSTERS:
            raise ValueError(f"Cannot launch {self} in clusters, which need compute capability 9.0. Leave cluster out.")
        if cluster is not None and math.prod(cluster) > _MAX_PORTABLE_CLUSTER:
            self._set("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        if is_cooperative:
            each, count = self.active_blocks(config), device.properties.multiprocessor_count
            if math.prod(config.grid()) > each * count:
                raise ValueError(
                    f"Cannot launch {self} cooperatively: the grid {config.grid()} cannot be resident all at once. It "
                    f"can have at most {each * count} blocks: max_active_blocks() on each of {count} multiprocessors."
                )

    def _set(self, attribute: str, value: int) -> None:
        with ContextGuard(self.context):
            kernels.set_attribute(self, self.handle, self.context.index, attribute, value)
