"""Questions about devices. None of them needs or makes a context."""

import ctypes
import re
from ctypes import c_int, c_size_t

from cudaly.sim._api import attributes
from cudaly.sim._api.entry import Int, entry
from cudaly.sim._base.status import DriverError, Status, require
from cudaly.sim._state.driver import Caller
from cudaly.sim._streams.objects import Device

NAME = "cudaly simulated GPU"
MIG_NAME = f"{NAME} MIG"


def mig_uuid(gpu: bytes) -> bytes:
    """That of the one instance on a GPU in MIG mode."""
    return bytes(byte ^ 0x0F for byte in gpu)


def _write_text(address: int, capacity: int, text: str) -> None:
    require(address and capacity > 0)
    data = text.encode()[: capacity - 1] + b"\0"
    ctypes.memmove(address, data, len(data))


@entry("cuDeviceGetCount")
def get_count(caller: Caller, count: c_int) -> None:
    count.value = len(caller.driver.devices)


@entry("cuDeviceGet")
def get(caller: Caller, handle: c_int, device: Device) -> None:
    handle.value = device.ordinal


@entry("cuDeviceGetName")
def get_name(caller: Caller, buffer: int, capacity: Int, device: Device) -> None:
    _write_text(buffer, capacity, MIG_NAME if caller.driver.settings.mig else NAME)


@entry("cuDeviceGetUuid")
def get_gpu_uuid(caller: Caller, buffer: int, device: Device) -> None:
    """The older form knows nothing of MIG."""
    require(buffer)
    ctypes.memmove(buffer, device.uuid, len(device.uuid))


@entry("cuDeviceGetUuid_v2")
def get_uuid(caller: Caller, buffer: int, device: Device) -> None:
    require(buffer)
    ctypes.memmove(buffer, mig_uuid(device.uuid) if caller.driver.settings.mig else device.uuid, len(device.uuid))


@entry("cuDeviceGetPCIBusId")
def get_pci_bus_id(caller: Caller, buffer: int, capacity: Int, device: Device) -> None:
    _write_text(buffer, capacity, f"0000:{device.pci_bus:02X}:00.0")


@entry("cuDeviceGetByPCIBusId")
def get_by_pci_bus_id(caller: Caller, handle: c_int, text: int) -> None:
    require(text)
    # The domain or the function may be left out.
    match = re.fullmatch(rb"(?:([\da-f]+):)?([\da-f]+):([\da-f]+)(?:\.([\da-f]+))?", ctypes.string_at(text).lower())
    if match is None:
        raise DriverError(Status.INVALID_VALUE)
    place = [int(part, 16) for part in match.groups(b"0")]
    found = [device for device in caller.driver.devices if place == [0, device.pci_bus, 0, 0]]
    require(found, Status.INVALID_DEVICE)
    handle.value = found[0].ordinal


@entry("cuDeviceTotalMem_v2")
def get_total_memory(caller: Caller, nbytes: c_size_t, device: Device) -> None:
    nbytes.value = device.total_memory


@entry("cuDeviceGetAttribute")
def get_attribute(caller: Caller, value: c_int, which: Int, device: Device) -> None:
    require(1 <= which <= attributes.LAST)
    own = {
        attributes.PCI_BUS_ID: device.pci_bus,
        attributes.MEMORY_POOLS_SUPPORTED: caller.driver.settings.memory_pools,
        attributes.VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: caller.driver.settings.virtual_memory,
        attributes.HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: caller.driver.settings.virtual_memory,
    }
    value.value = own.get(which, attributes.VALUES.get(which, 0))


@entry("cuDeviceComputeCapability")
def get_compute_capability(caller: Caller, major: c_int, minor: c_int, device: Device) -> None:
    major.value, minor.value = attributes.COMPUTE_CAPABILITY


@entry("cuDeviceCanAccessPeer")
def can_access_peer(caller: Caller, answer: c_int, device: Device, peer: Device) -> None:
    answer.value = caller.driver.settings.peer_access and device is not peer
