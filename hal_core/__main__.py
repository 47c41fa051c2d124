"""`python -m hal_core` is the `hal` command."""

import sys

from hal_core.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
