"""A bar on standard error, if that is a terminal."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

from hal_core.cli.output import inert


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Give a function to call with the name of each piece of work, as it begins."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda name: None
        return
    columns = MofNCompleteColumn(), *reversed(Progress.get_default_columns()[:2])
    # No refreshing thread, which would take a core from the work that is being timed.
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task, done = bar.add_task("", total=total), itertools.count()
        yield lambda name: bar.update(
            task, completed=next(done), description=escape(inert(name)), refresh=True
        )
