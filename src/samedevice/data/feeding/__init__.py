"""From a loader to the device: the parts of `DeviceLoader`."""
