"""ctypes bindings to the few calls that we make into each NVIDIA library."""
