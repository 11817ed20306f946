"""Notes and progress bars, on standard error so that standard output stays machine-readable."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_INTERVAL = 30.0  # Seconds between progress lines when standard error is a file.


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int, unit: str = "images") -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each count of finished items. Shows the rate and the time left."""
    start = time.monotonic()
    done, logged = 0, start

    def status() -> str:
        rate = done / max(time.monotonic() - start, 1e-9)
        left = round((total - done) / rate) if rate else 0
        return f"{done:,}/{total:,}  {rate:,.0f} {unit}/s  {left // 60}:{left % 60:02} left"

    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[status]}")
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total, status="")

            def draw(count: int) -> None:
                nonlocal done
                done += count
                bar.update(task, completed=done, status=status())

            yield draw
    else:

        def log(count: int) -> None:
            nonlocal done, logged
            done += count
            if time.monotonic() - logged > LOG_INTERVAL:
                logged = time.monotonic()
                note(f"{title}: {status()}")

        yield log
    if time.monotonic() - start > 2:
        note(f"{title}: {done:,} {unit} in {(took := time.monotonic() - start):.0f} s, {done / took:,.0f} {unit}/s")
