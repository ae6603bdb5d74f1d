"""Locks that keep processes from compiling the same kernel at once.

They only save work. Entries are published atomically, so a lock that does nothing, cannot be
taken or is never released is no reason to fail.
"""

from contextlib import ExitStack
from pathlib import Path

PATIENCE_SECONDS = 120


def claim(path: Path, held: ExitStack, wait: bool = False) -> bool:
    """Take a lock until `held` closes. False means that another process has it."""
    import filelock  # Slow to import, and a cache hit has no use for it.

    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=PATIENCE_SECONDS if wait else 0)
    except filelock.Timeout:
        return False
    except (OSError, NotImplementedError):  # A file system without locks, or another user's file.
        return True
    held.callback(lock.release)
    return True
