"""Ranking, leases and configuration. Nothing here opens a device or loads NumPy."""
