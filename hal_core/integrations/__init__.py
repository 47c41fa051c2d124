"""Adapters for frameworks, each behind the extra of its name. They use the public API alone."""
