"""Has Accelerate give the ranks of a context group the same batch, and count it once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.integrations.versions import require_methods

require_methods(Accelerator, ["_prepare_device_mesh", "prepare_data_loader", "gather_for_metrics"])


class _Sizes:
    """All that Accelerate reads of a mesh as it prepares a loader. A real one would make process groups."""

    def __init__(self, **sizes: int) -> None:
        self.mesh_dim_names, self._sizes = tuple(sizes), sizes

    def __getitem__(self, name: str) -> Any:
        return SimpleNamespace(size=lambda: self._sizes[name])


class ContextBatches:
    """`ranks` is asked each time, since a model may be sharded after the accelerator is made."""

    def __init__(self, accelerator: Any, ranks: Callable[[], int]) -> None:
        self._accelerator, self._ranks, self._are_shares = accelerator, ranks, False
        self._usual_mesh, self._usual_gather = accelerator._prepare_device_mesh, accelerator.gather_for_metrics
        accelerator._prepare_device_mesh, accelerator.gather_for_metrics = self._mesh, self._gather_for_metrics

    @contextlib.contextmanager
    def as_shares(self) -> Iterator[None]:
        """In this context, the ranks of a group report on different tokens, so all count."""
        self._are_shares = True
        try:
            yield
        finally:
            self._are_shares = False

    def _mesh(self) -> Any:
        if (ranks := self._ranks()) == 1:
            return self._usual_mesh()
        config = self._accelerator.dataloader_config
        # It would hand each rank another slice of an iterable dataset.
        config.dispatch_batches = bool(config.dispatch_batches)
        return _Sizes(dp_shard=self._accelerator.num_processes // ranks, cp=ranks)

    def _gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        accelerator = self._accelerator
        if (ranks := self._ranks()) == 1 or self._are_shares:
            return self._usual_gather(input_data, use_gather_object)
        if use_gather_object or not all(map(torch.is_tensor, _torch.tensors.tree_leaves(input_data))):
            return self._usual_gather([] if accelerator.process_index % ranks else input_data, True)

        def first_of_each(gathered: Tensor) -> Tensor:
            groups = accelerator.num_processes // ranks
            return gathered.unflatten(0, (groups, ranks, len(gathered) // groups // ranks))[:, 0].flatten(0, 1)

        accelerator.gather = lambda data: recursively_apply(first_of_each, Accelerator.gather(accelerator, data))
        try:
            return self._usual_gather(input_data)
        finally:
            del accelerator.gather


def own_labels(labels: Tensor, rank: int, ranks: int) -> Tensor:
    """Deals the labels that count out to the ranks in turn."""
    turns = (labels != -100).flatten().cumsum(0).view_as(labels)
    return labels.masked_fill(turns % ranks != rank % ranks, -100)
