"""From a fault to a call that the device accepts."""
