"""The OpenCL backend for hal."""
