"""Reads and writes safetensors files in the layout of a Hugging Face folder."""

from __future__ import annotations

import itertools
import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.weights import atomic

WEIGHTS = "model.safetensors"
DIFFUSION_WEIGHTS = "diffusion_pytorch_model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_INDEX = ".index.json"
_READING_ORDER = WEIGHTS, WEIGHTS + _INDEX, DIFFUSION_WEIGHTS + _INDEX, DIFFUSION_WEIGHTS, ADAPTER_WEIGHTS


def _safetensors() -> ModuleType:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ShardingError("It needs the safetensors package: pip install safetensors") from error
    return safetensors


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:
        """Reads just these slices."""
        # Opened anew each time, as the pages that were read stay mapped until the file is closed.
        with _safetensors().safe_open(self.file, "pt") as file:
            return file.get_slice(self.name)[index]


def locate(path: Path) -> Path:
    """The weights file or index that `path` stands for, in the order that `from_pretrained` tries them."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise ShardingError(
            f"{path} does not exist. For a model on the Hugging Face Hub, pass the folder that "
            "huggingface_hub.snapshot_download returns."
        )
    for name in _READING_ORDER:
        if (path / name).is_file():
            return path / name
    found = listing(sorted(entry.name for entry in path.iterdir()))
    if (path / "model_index.json").is_file():
        raise ShardingError(f"{path} holds a whole pipeline: {found}. Pass the folder of one model in it.")
    raise ShardingError(
        f"{path} has no {WEIGHTS} or {WEIGHTS}{_INDEX}; it holds {found}. Give the path of a "
        "safetensors file or index that has another name, or convert other formats with save_pretrained."
    )


def other_weights(folder: Path) -> list[str]:
    """The files under whose names other libraries, such as open_clip, look for a model's weights."""
    return sorted(path.name for suffix in ("safetensors", "bin") for path in folder.glob(f"*_model*.{suffix}"))


def contents(path: Path) -> dict[str, Stored]:
    """What a weights file, or the files of an index, hold. Reads headers alone, and checks each length."""
    if path.suffix != ".json":
        return _header(path)
    files = _read_index(path)
    headers = {file: _header(path.parent / file) for file in sorted(set(files.values()))}
    for name, file in files.items():
        if name not in headers[file]:
            raise ShardingError(f"{path} puts {name} in {file}, which does not have it. Copy both again.")
    return {name: headers[file][name] for name, file in files.items()}


def _header(path: Path) -> dict[str, Stored]:
    safetensors = _safetensors()
    try:
        with safetensors.safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            found = {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except (OSError, safetensors.SafetensorError) as error:
        raise ShardingError(
            f"{path} is missing, cut short or not a safetensors file ({error}). Download or copy it again."
        ) from error
    for name, (_, dtype) in found.items():
        if dtype not in safetensors.torch._TYPES:
            raise ShardingError(f"{name} in {path} is quantised ({dtype}). Use an unquantised checkpoint.")
    return {name: Stored(path, name, shape, safetensors.torch._TYPES[dtype]) for name, (shape, dtype) in found.items()}


def _read_index(path: Path) -> dict[str, str]:
    try:
        # From bytes, json finds the encoding itself and skips a byte-order mark.
        index = json.loads(path.read_bytes())
    except ValueError as error:
        raise ShardingError(f"{path} is not valid JSON ({error}). Download or copy it again.") from error
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not files:
        raise ShardingError(f'{path} is not an index of weights: it has no "weight_map" from names to files.')
    for name, file in files.items():
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise ShardingError(f"{path} puts {name} in {file!r}, which is not a file inside its folder.")
    return files


class Writer:
    """Fills files of up to `file_bytes` in `place`, to replace the weights in `folder`. It holds one at a time."""

    def __init__(self, place: Path, folder: Path, weights_name: str, file_bytes: float) -> None:
        self._place, self._folder, self._weights_name, self._file_bytes = place, folder, weights_name, file_bytes
        self._held: dict[str, Tensor] = {}
        # The number of the file that each tensor is in.
        self._numbers: dict[str, int] = {}
        self._count = self._bytes = self._held_bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        size = sum(one.nbytes for one in tensors.values())
        if self._held and self._held_bytes + size > self._file_bytes:
            self._write()
        self._bytes, self._held_bytes = self._bytes + size, self._held_bytes + size
        for name, tensor in tensors.items():
            # safetensors refuses tensors that share memory, as tied weights and split experts do.
            self._held[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
            self._numbers[name] = self._count

    def close(self) -> None:
        """Only now is it known how many files there are, which their names tell."""
        self._write()
        names = [self._weights_name] if self._count == 1 else self._unused_names()
        for number, name in enumerate(names):
            (self._place / str(number)).rename(self._place / name)
        if self._count > 1:
            files = {name: names[number] for name, number in self._numbers.items()}
            index = json.dumps({"metadata": {"total_size": self._bytes}, "weight_map": files}, indent=2, sort_keys=True)
            (self._place / (self._weights_name + _INDEX)).write_text(index + "\n")

    def _write(self) -> None:
        # safetensors renames a private temporary file over this one, which has the mode that new files get here.
        (path := self._place / str(self._count)).touch()
        mode = stat.S_IMODE(path.stat().st_mode)
        _safetensors().torch.save_file(self._held, path, metadata={"format": "pt"})
        # Not every file system has modes.
        with suppress(OSError):
            path.chmod(mode)
        self._held, self._held_bytes, self._count = {}, 0, self._count + 1

    def _unused_names(self) -> list[str]:
        """The previous export's files must stay as they are until the index stops naming them."""
        for version in itertools.count(1):
            stem = Path(self._weights_name).stem + (f"-v{version}" if version > 1 else "")
            names = [f"{stem}-{number:05}-of-{self._count:05}.safetensors" for number in range(1, self._count + 1)]
            if not any(os.path.lexists(self._folder / name) for name in names):
                break
        return names


def exported(weights_name: str) -> atomic.Contents:
    def files(folder: Path) -> list[Path]:
        """The index must go before the files that it names, since diffusers prefers it to the single file."""
        index = folder / (weights_name + _INDEX)
        others = (_files_of(one) for one in folder.glob("*" + _INDEX) if one != index)
        return [folder / weights_name, index, *(folder / name for name in _files_of(index).difference(*others))]

    return atomic.Contents(f".yafsdp-{Path(weights_name).stem}", files)


def _files_of(index: Path) -> set[str]:
    try:
        return {os.path.normpath(name) for name in _read_index(index).values() if name.endswith(".safetensors")}
    except (FileNotFoundError, ShardingError):
        return set()
