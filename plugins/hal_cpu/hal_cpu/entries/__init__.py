"""From problems to programs: which kernels run, on which tiles."""
