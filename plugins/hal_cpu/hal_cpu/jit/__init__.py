"""From Python generators to loaded machine code."""
