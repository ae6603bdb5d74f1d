"""The keys that docs/cli.md promises for `--json`, and those that a command printed."""

import re

from tests.support.pages import ROOT

_MANUAL = ROOT / "docs" / "cli.md"


def promised_keys(*commands):
    section = _MANUAL.read_text().split("\n## JSON\n")[1].split("\n## ")[0]
    rows = dict(re.findall(r"^\| `(.+?)` \| (.+) \|$", section, re.MULTILINE))
    return {key for command in commands for key in re.findall(r"`(\w+)`", rows[command])}


def keys_of(value, skip=()):
    """At every depth, but for those inside `skip`, which are data."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, skip)}
    if isinstance(value, dict):
        return {*value, *keys_of([value[key] for key in value if key not in skip], skip)}
    return set()
