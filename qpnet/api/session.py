"""What surrounds a job: the compilation cache, signals, and failures of the machine put in the user's terms."""

import errno
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from qpnet.data import cache
from qpnet.errors import UserError


def keep_compilations(cache_dir: str | None) -> None:
    """Turns on JAX's persistent compilation cache, unless the user has set up their own."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        folder = cache.folder(cache_dir) / cache.COMPILED
        folder.mkdir(mode=0o700, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


@contextmanager
def explained_failures() -> Iterator[None]:
    kept = "The last good checkpoint is kept, and the same command resumes from it"
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(f"The disk is full. {kept} once there is room; `qpnet cache clear` may make some.") from error
    except (MemoryError, RuntimeError, ValueError) as error:  # JAX raises either of the last two.
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            f"The device ran out of memory. {kept}: add --accumulate 4 to take each batch in parts. "
            "A new run can also use a smaller --batch-size, --image-size or --backbone."
        ) from error


class Stopped(KeyboardInterrupt):
    """Training was asked to stop, and has saved its state."""

    def __init__(self, number: int) -> None:
        super().__init__("Stopped and saved. Run the same command again to resume.")
        self.status = 128 + number


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that Ctrl-C or SIGTERM adds its number to instead of ending the process. A second one ends it."""
    received: list[int] = []

    def defer(number: int, _: Any) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
