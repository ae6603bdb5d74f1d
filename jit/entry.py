"""A compiled kernel on disk: one file, so that one rename publishes or replaces all of it.

    cubin | JSON record | length of the record (4 bytes) | SHA-256 of all that (32 bytes)

ELF readers ignore what follows the cubin, so `cuobjdump` and `nvdisasm` open the file as it is.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from . import driver
from .recipe import Recipe

FILE_NAME = re.compile(r"[\w-]+\.[0-9a-f]{24}\.nv(rtc|cc)-.+\.cubin")
_LENGTH_BYTES = 4
_CHECKSUM_BYTES = 32


@dataclass(frozen=True)
class Entry:
    path: Path
    cubin: bytes
    digest: str
    compiler: str
    cuda_major: int
    log: str


def file_name(recipe: Recipe, compiler: str) -> str:
    return f"{recipe.name}.{recipe.digest}.{compiler}.cubin"


def write(entry: Entry, draft: Path) -> None:
    """Store the entry at its path, by way of `draft`, a private file on the same file system."""
    fields = {key: value for key, value in vars(entry).items() if key not in ("path", "cubin")}
    record = json.dumps(fields).encode()
    content = entry.cubin + record + len(record).to_bytes(_LENGTH_BYTES, "little")
    with draft.open("wb") as file:
        file.write(content + hashlib.sha256(content).digest())
        file.flush()
        os.fsync(file.fileno())
    draft.replace(entry.path)


def read(path: Path) -> Entry | None:
    """The entry at `path`, or None if it is missing, unreadable or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    content, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        return None
    end = len(content) - _LENGTH_BYTES
    start = end - int.from_bytes(content[end:], "little")
    return Entry(path, content[:start], **json.loads(content[start:end]))


def first_usable(paths: Iterable[Path], recipe: Recipe) -> Entry | None:
    """The first entry that is intact, was built from `recipe`, and suits the installed driver."""
    for entry in map(read, paths):
        if entry and entry.digest == recipe.digest and driver.can_load(entry.cuda_major):
            return entry
    return None
