"""One more entry for the CPU."""
