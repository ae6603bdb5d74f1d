"""The files of a checkpoint, in a folder or on the hub, each opened only when it is needed."""

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

MODELOPT_CONFIG = "hf_quant_config.json"

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.json)")
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, at odds with its config, or of an unsupported kind."""


class Checkpoint:
    """A folder, the config file in one, or the name of a model on the Hugging Face hub."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = os.fspath(source)
        path = Path(source).expanduser()
        self.config_name = path.name if path.is_file() else "config.json"
        self._folder = path.parent if path.is_file() else path if path.is_dir() else None
        self._open_files: dict[str, Any] = {}
        # A mistyped path stays off the network.
        if not self.source or not (self._folder or _HUB_NAME.fullmatch(self.source)):
            raise CheckpointError(
                f"{self.source!r} is not a folder, a config file or a hub name such as owner/model"
            )

    def read_json(self, name: str) -> dict[str, Any] | None:
        """The object in one of the checkpoint's JSON files, or None if there is no such file."""
        path = self._find(name)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())  # from bytes, json detects BOMs and UTF-16
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} must hold a JSON object, got {type(content).__name__}")
        return content

    @cached_property
    def file_of_tensor(self) -> dict[str, str]:
        index = self.read_json(_INDEX)
        if index is None:
            return dict.fromkeys(self._open(_WEIGHTS, "any tensor").keys(), _WEIGHTS)
        if not isinstance(index.get("weight_map"), dict):
            raise CheckpointError(f"{self.source}: {_INDEX} has no 'weight_map'")
        return dict(index["weight_map"])

    def read_tensor(self, name: str) -> Tensor:
        """A CPU tensor that may be a view of the file."""
        if name not in self.file_of_tensor:
            raise CheckpointError(f"{self.source} has no tensor {name}")
        file = self.file_of_tensor[name]
        try:
            tensor: Tensor = self._open(file, name).get_tensor(name)
        except SafetensorError as error:
            raise CheckpointError(f"cannot read {name} from {file}: {error}") from error
        return tensor

    def _open(self, file: str, wanted: str) -> Any:
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise CheckpointError(
                f"cannot read {wanted}: {_INDEX} names {file!r}; expected a file in {self.source}"
            )
        if file not in self._open_files:
            path = self._find(file)
            if path is None:
                raise CheckpointError(
                    f"cannot read {wanted}: {self.source} has no {file} (only safetensors are read)"
                )
            try:
                self._open_files[file] = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise CheckpointError(
                    f"cannot read {wanted}: {path} is cut short or damaged ({error})"
                ) from error
        return self._open_files[file]

    def _find(self, name: str) -> Path | None:
        if self._folder is None:
            return self._download(name)
        path = self._folder / name
        return path if path.is_file() else None

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download  # slow to import

        try:
            return Path(hf_hub_download(self.source, name))
        except (errors.EntryNotFoundError, errors.HFValidationError, OSError) as error:
            # Only these two are optional. Offline, an uncached file looks like an absent one.
            if isinstance(error, errors.EntryNotFoundError) and name in (_INDEX, MODELOPT_CONFIG):
                return None
            raise CheckpointError(
                f"{self.source} is not a folder, and the hub did not give its {name}: {error}"
            ) from error
