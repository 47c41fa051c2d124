"""Devices, tensors, streams and the ordering between them.

The public classes are facades. Each has one private attribute for the object behind it, and the
folders below work on those objects alone.
"""
