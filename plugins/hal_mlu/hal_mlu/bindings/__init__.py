"""Neuware's C interfaces, through ctypes."""
