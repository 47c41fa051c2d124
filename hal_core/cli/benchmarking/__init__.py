"""The parts of `hal bench`."""
