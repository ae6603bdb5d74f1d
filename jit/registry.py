"""The list of the specs that this process has generated."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from .recipe import Source

if TYPE_CHECKING:
    from .spec import JitSpec


@dataclass(frozen=True)
class JitSpecStatus:
    name: str
    created_at: datetime
    is_compiled: bool
    is_aot: bool
    library_path: Path | None
    sources: tuple[Source, ...]

    @property
    def status(self) -> str:
        return "Compiled" if self.is_compiled else "Not Compiled"


class JitSpecRegistry:
    """Specs by name. A later spec replaces an earlier one of the same name."""

    def __init__(self) -> None:
        self._specs: dict[str, JitSpec] = {}

    def register(self, spec: JitSpec) -> None:
        self._specs[spec.name] = spec

    def get_all_specs(self) -> dict[str, JitSpec]:
        return dict(self._specs)

    def get_spec_status(self, name: str) -> JitSpecStatus | None:
        return self._specs[name].status() if name in self._specs else None

    def get_all_statuses(self) -> list[JitSpecStatus]:
        return [spec.status() for spec in self.get_all_specs().values()]

    def get_stats(self) -> dict[str, int]:
        statuses = self.get_all_statuses()
        total, compiled = len(statuses), sum(status.is_compiled for status in statuses)
        return {"total": total, "compiled": compiled, "not_compiled": total - compiled}


jit_spec_registry = JitSpecRegistry()
