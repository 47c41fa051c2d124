"""Group norm, by the kernel of the other norms."""

from hal_cuda.entries.norm import entries

__all__ = ["entries"]
