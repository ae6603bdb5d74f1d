"""Everything that decides a cubin's contents, apart from the compiler.

The files that are hashed are the files that are compiled: a build sees only this snapshot, so
an edit in mid-build cannot be stored under the old key, and no install path reaches the compiler.
"""

import functools
import hashlib
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# Raise this on changing the format of an entry, or the flags that compilers.py adds.
_REVISION = "1"
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(["<])([^">\n]+)[">]', re.MULTILINE)


@dataclass(frozen=True)
class GeneratedSource:
    """A file that exists in memory, and on disk only while it is being compiled."""

    name: str
    text: str


Source = Path | GeneratedSource


@dataclass(frozen=True)
class Recipe:
    name: str
    arch: str
    flags: tuple[str, ...]
    main: str
    files: Mapping[str, str]  # By path, relative to the one folder on the include path.

    @functools.cached_property
    def digest(self) -> str:
        fields = [_REVISION, self.arch, self.main, *self.flags]
        for path, text in sorted(self.files.items()):
            fields += ["", path, text]
        return hashlib.sha256("\0".join(fields).encode()).hexdigest()[:24]

    def write_files(self, folder: Path) -> None:
        for path, text in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")


def tree_path(source: Source, include_dirs: Sequence[Path]) -> str:
    """Where a source lies in a recipe: as in its include folder if it has one, else at the top."""
    if isinstance(source, Path):
        for folder in include_dirs:
            if source.is_relative_to(folder):
                return posixpath.normpath(source.relative_to(folder))
    return posixpath.normpath(source.name)


def snapshot(sources: Sequence[Source], include_dirs: Sequence[Path]) -> dict[str, str]:
    """The text of the sources and of every header they can reach, whatever the `#if`s say."""
    origins = {tree_path(source, include_dirs): source for source in sources}
    files = {}
    pending = list(origins)
    while pending:
        path = pending.pop()
        if path.startswith(("../", "/")):
            raise ValueError(f"{path} lies outside the folders of extra_include_paths")
        origin = origins[path]
        text = origin.text if isinstance(origin, GeneratedSource) else _read(origin)
        if text is None:
            raise FileNotFoundError(f"source {origin} does not exist")
        files[path] = text
        for delimiter, name in _includes(text):
            places = [(name, folder) for folder in include_dirs]
            if delimiter == '"' and isinstance(origin, Path):
                places.insert(0, (posixpath.join(posixpath.dirname(path), name), origin.parent))
            for header, folder in places:
                header = posixpath.normpath(header)
                if header in origins:
                    break
                if _read(folder / name) is not None:
                    origins[header] = folder / name
                    pending.append(header)
                    break
    return files


@functools.cache
def _read(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


@functools.lru_cache(maxsize=256)
def _includes(text: str) -> list[tuple[str, str]]:
    return _INCLUDE.findall(text)
