"""From the numbers of samples to a finished batch, on the CPU or on a device."""
