"""Locks that keep processes from making the same file at once.

They only save work. Files are published atomically, so a lock that does nothing, cannot be
taken or is never released is no reason to fail.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

PATIENCE_SECONDS = 120


class Locks:
    """The locks that one thread holds. Leaving the `with` block releases what is left of them."""

    def __init__(self) -> None:
        self._releases: dict[Path, Callable[[], None]] = {}

    def __enter__(self) -> "Locks":
        return self

    def __exit__(self, *exception: object) -> None:
        for path in list(self._releases):
            self.release(path)

    def claim(self, path: Path, wait: bool = False) -> bool:
        """Try to take a lock. False means that another process has it."""
        import filelock  # Slow to import, and a cache hit has no use for it.

        lock = filelock.FileLock(path)
        try:
            lock.acquire(timeout=PATIENCE_SECONDS if wait else 0)
        except filelock.Timeout:
            return False
        except (OSError, NotImplementedError):  # A disk without locks, or another user's file.
            return True
        self._releases[path] = lock.release
        return True

    def release(self, path: Path) -> None:
        if release := self._releases.pop(path, None):
            with suppress(OSError):  # A network disk may have lost the lock or its file.
                release()
