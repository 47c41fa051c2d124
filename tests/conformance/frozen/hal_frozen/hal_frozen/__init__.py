"""The frozen backend for hal."""
