"""For testing programs and plugins: the simulated backend, its fixture, the conformance suite.

Discovery and pytest import this package at every start, so it imports nothing itself.
"""
