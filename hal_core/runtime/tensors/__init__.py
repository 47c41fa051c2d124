"""Views of memory, and the Tensor that users hold for one."""
