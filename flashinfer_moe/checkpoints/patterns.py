"""The lists of modules in a quantiser's config: names, globs and regular expressions."""

import fnmatch
import itertools
import re
from collections.abc import Sequence

# What may come before "layers.". A config and its tensors often disagree on it.
DECODER_PREFIX = r"(?:(?:model|backbone|language_model)\.)*"

_PREFIX = re.compile(rf"^{DECODER_PREFIX}(?=layers\.)")
_REGEX = "re:"


class Patterns:
    """A name or glob matches whole parts of a module's name, and so all that a module contains.

    After "re:" comes a regular expression, which matches from the start of the name.
    """

    def __init__(self, entries: Sequence[str]) -> None:
        self.entries = entries
        plain = {_PREFIX.sub("", entry) for entry in entries if not entry.startswith(_REGEX)}
        # Some configs name every projection of every expert, so names are looked up, not tried.
        self._names = {entry for entry in plain if "*" not in entry}
        self._globs = [_glob(entry) for entry in plain - self._names]
        self._regexes = [_regex(entry) for entry in entries if entry.startswith(_REGEX)]

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = itertools.combinations(range(len(parts) + 1), 2)
        return (
            any(".".join(parts[start:stop]) in self._names for start, stop in runs)
            or any(glob.match(f".{module}.") for glob in self._globs)
            or any(regex.match(module) for regex in self._regexes)
        )


def _glob(entry: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(f"*.{entry.removesuffix('.*')}.*"))


def _regex(entry: str) -> re.Pattern[str]:
    try:
        return re.compile(entry.removeprefix(_REGEX))
    except re.error as error:
        raise ValueError(f"quantization_config has the bad pattern {entry!r}: {error}") from None
