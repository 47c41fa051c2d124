"""Entry points, checked plugins and device lists. Nothing here loads NumPy or opens a device."""
