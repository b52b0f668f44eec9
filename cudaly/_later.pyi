from cudaly._core.devices.device import Device as Device
