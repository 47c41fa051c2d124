"""The generators of machine code. Geometry is a run-time parameter of each kernel."""
