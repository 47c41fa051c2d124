"""From a call to the entry that runs it. It reads operations' definitions, and knows none."""
