"""Devices, tensors, streams and the ordering between them.

The classes here are public, and their underscored members are shared within the core.
"""
