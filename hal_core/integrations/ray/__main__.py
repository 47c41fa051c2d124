"""`python -m hal_core.integrations.ray ray start ...` starts a node that offers its devices."""

import os
import sys

from hal_core.integrations.ray import node_environment

if __name__ == "__main__":
    command = sys.argv[1:]
    if not command or command[0].startswith("-"):
        print("usage: python -m hal_core.integrations.ray ray start [OPTION...]", file=sys.stderr)
        sys.exit(2)
    try:
        os.execvpe(command[0], command, {**os.environ, **node_environment()})
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        sys.exit(2)
