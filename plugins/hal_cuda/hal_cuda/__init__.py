"""NVIDIA GPUs for hal. Programs use them through `hal_core`; nothing here is public."""
