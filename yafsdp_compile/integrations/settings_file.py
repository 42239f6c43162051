"""Reads the YAML file of settings. Its size and nesting are limited, so that no file takes long or much memory."""

from __future__ import annotations

import reprlib
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import torch
import yaml
from torch.distributed.tensor import Shard

from yafsdp_compile.names import nearest

MOST_BYTES, MOST_LEVELS, MOST_ALIASES = 2**18, 16, 16
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_DTYPES |= {"double": "float64"} | {name: name for name in ("bfloat16", "float16", "float32", "float64")}


def _dtype(value: str) -> torch.dtype:
    if (name := _DTYPES.get(value.removeprefix("torch."))) is None:
        raise ValueError("Write bfloat16, float16 or float32")
    return getattr(torch, name)


Dtype = Annotated[str, pydantic.AfterValidator(_dtype)]
Count = Annotated[int, pydantic.Field(gt=0, lt=2**31)]
Size = int | float | str


class _File(pydantic.BaseModel, strict=True, extra="forbid"):
    """Every argument of `shard`, some of `torch.compile`, the backend's options, and the trainers' own."""

    mesh: list[Count] | None = None
    param_dtype: Dtype | None = None
    reduce_dtype: Dtype | None = None
    wire_dtype: Dtype | None = None
    secondary_ranks: Count | None = None
    ignore: list[str] | str | None = None
    replicate: list[str] | str | None = None
    broadcast_buffers: bool | None = None
    offload: bool | None = None
    placement: Annotated[Literal["rows"], pydantic.AfterValidator(lambda _: lambda parameter: Shard(0))] | None = None
    expert_ranks: Count | None = None
    context_ranks: Count | None = None

    mode: str | None = None
    dynamic: bool | None = None
    fullgraph: bool | None = None

    transport: str | None = None
    memory_budget: Size | None = None
    peak_memory: Size | Literal[False] | None = None
    chunk_loss: bool | None = None
    drop_padding: bool | None = None
    hardware: str | None = None
    inductor: bool | None = None
    check_ranks: bool | None = None
    share_blocks: bool | None = None
    progress: bool | None = None

    monitor: bool | None = None
    verify: bool | None = None


KEYS = tuple(_File.model_fields)


def read_settings(path: str) -> dict[str, Any]:
    """The values that the file gives. Raises `ValueError` with the cause."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        _check_limits(content)
        stored = yaml.safe_load(content)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read the settings in {path}: {error}") from None
    if not isinstance(stored := {} if stored is None else stored, dict):
        raise ValueError(f"{path} must hold lines such as `peak_memory: 70GiB`, and not a {type(stored).__name__}.")
    for key in stored.keys() - {*KEYS}:
        key = str(key)[:100]
        raise ValueError(f"{path} has the unknown key {key!r}. Did you mean {nearest(key, KEYS)!r}?")
    try:
        return {key: value for key, value in _File(**stored) if value is not None}
    except pydantic.ValidationError as error:
        problem = error.errors(include_input=False)[0]
        key, advice = problem["loc"][0], problem["msg"].removeprefix("Value error, ").replace("Input", "It")
        raise ValueError(f"{path} has {key}: {reprlib.repr(stored[key])}. {advice}.") from None


def _check_limits(content: bytes) -> None:
    """PyYAML builds nested values by recursion, lets merged aliases multiply, and takes the last of two equal keys."""
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES // 2**10} KiB, the limit. Is it the right file?")
    level = aliases = 0
    outermost = []
    for event in yaml.parse(content, yaml.SafeLoader):
        if level == 1 and isinstance(event, yaml.NodeEvent):
            outermost.append(getattr(event, "value", None))
        level += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if level > MOST_LEVELS:
            raise ValueError(f"it nests more than {MOST_LEVELS} levels deep, the limit. Settings need two.")
        if aliases > MOST_ALIASES:
            raise ValueError(f"it has more than {MOST_ALIASES} aliases, the limit. Write the values out.")
    for key in KEYS:
        if outermost[::2].count(key) > 1:
            raise ValueError(f"it gives {key} twice. Keep one.")
