"""The one decode step, and the device state that it works on."""
