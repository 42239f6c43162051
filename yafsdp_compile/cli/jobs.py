"""A training run as the command line describes it, and its simulation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import torch

from yafsdp_compile import _torch
from yafsdp_compile.cli.linear_attention import without_loops
from yafsdp_compile.cli.models import Model
from yafsdp_compile.cli.parts import prepare
from yafsdp_compile.cli.transformers_models import causes, quietly, refusal
from yafsdp_compile.parameters.records import Precision
from yafsdp_compile.report import Report, explain
from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.schedule.layout import Layout, choose_cut

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
MOST_TOKENS = 2**24
_HARMLESS_GROWTH = 1.25


@dataclass(frozen=True)
class Job:
    """Each field is the flag of `yafsdp plan` with that name."""

    ranks: int
    seq_len: int
    batch_size: int = 1
    checkpoint_layers: int = 0
    precision: str = "bf16"
    memory_budget: int | None = None
    replicas: int = 1
    secondary_ranks: int | None = None
    whole_graph: bool = False
    reduce_dtype: str | None = None
    wire_dtype: str | None = None
    peak_memory: int | None = None
    offload: bool = False
    expert_ranks: int | None = None
    context_ranks: int | None = None
    global_batch: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "whole_graph", self.whole_graph or self._needs_whole_graph)

    @property
    def _needs_whole_graph(self) -> bool:
        return bool(self.peak_memory) or (self.context_ranks or 1) > 1

    @property
    def dtypes(self) -> Precision:
        return Precision(*(_DTYPES.get(name or "") for name in (self.precision, self.reduce_dtype, self.wire_dtype)))

    @property
    def rank_tokens(self) -> float:
        """In one microbatch of one rank."""
        return self.batch_size * self.seq_len / (self.context_ranks or 1)

    @property
    def microbatch_tokens(self) -> int:
        return self.ranks // (self.context_ranks or 1) * self.batch_size * self.seq_len

    @property
    def tokens(self) -> int:
        """In one step of the whole job."""
        return self.global_batch or self.microbatch_tokens

    @property
    def microbatches(self) -> int:
        return self.tokens // self.microbatch_tokens

    def in_whole_microbatches(self) -> Job:
        """With its global batch rounded up."""
        least = self.microbatch_tokens
        return replace(self, global_batch=self.global_batch and -(-self.global_batch // least) * least)

    def flags(self, old: Job | None = None) -> list[str]:
        """The arguments that make this job of the `old` one, or of the defaults."""
        before, found = asdict(old or Job(0, 0)), []
        implied = {
            "whole_graph": self._needs_whole_graph,
            "global_batch": not before["global_batch"] and self.microbatches == 1,
        }
        for key, value in asdict(self).items():
            if value != before[key] and not implied.get(key):
                flag = f"--{key.replace('_', '-')}"
                found += ["without", flag] if value is None else [flag] if value is True else [flag, str(value)]
        return found

    def fault(self, layers: int) -> str | None:
        """Why there can be no such job."""
        if self.checkpoint_layers > layers:
            return f"--checkpoint-layers is {self.checkpoint_layers}, but the model has {layers} layers."
        if self.batch_size * self.seq_len > MOST_TOKENS:
            return f"--batch-size times --seq-len counts one rank's tokens, and must be at most {MOST_TOKENS}."
        if self.ranks % self.replicas:
            return f"--replicas {self.replicas} must divide --ranks {self.ranks}."
        if self.ranks % (self.context_ranks or 1):
            return f"--context-ranks {self.context_ranks} must divide --ranks {self.ranks}."
        if self.secondary_ranks and (each := self.ranks // self.replicas) % self.secondary_ranks:
            return f"--secondary-ranks {self.secondary_ranks} must divide the {each} ranks of one replica."
        if self.tokens % (least := self.microbatch_tokens):
            return (
                f"--global-batch counts tokens, and must be a multiple of the {least} in one microbatch of all ranks. "
                f"Try {self.in_whole_microbatches().tokens}."
            )
        return None


def explain_job(model: Model, job: Job, hardware: Hardware) -> Report:
    if model.config is None:
        return _explain(model, job, hardware)
    try:
        with quietly():
            return _explain(model, job, hardware)
    except Exception as error:
        if type(error).__module__.startswith("yafsdp_compile."):
            raise
        *_, cause = causes(error)
        raise ValueError(f"Cannot use {model.config}: {refusal('run the model that it describes', cause)}") from error


def _explain(model: Model, job: Job, hardware: Hardware) -> Report:
    tokens = torch.empty(job.batch_size, job.seq_len, dtype=torch.int64, device="meta")
    module = prepare(model.build(), torch.empty_like(tokens), job.checkpoint_layers, job.whole_graph)
    # What Dynamo gave up on would run eagerly, and its compute would go uncounted.
    with _torch.dry_runs.patient_dynamo(recompiles=4 * model.layers + 256), without_loops(module):
        report = explain(
            module,
            tokens,
            world_size=job.ranks,
            options={"hardware": hardware, "memory_budget": job.memory_budget, "peak_memory": job.peak_memory},
            replicas=job.replicas,
            secondary_ranks=job.secondary_ranks,
            offload=job.offload,
            expert_ranks=job.expert_ranks,
            context_ranks=job.context_ranks,
            optimizer_bytes=model.optimizer_bytes,
            **vars(job.dtypes),
            **model.keywords,
        )
    mode = (
        "Traced as one graph, as by torch.compile(model)."
        if job.whole_graph
        else "Compiled block by block, as are the embedding, the last norm and the head with its loss."
    )
    report.title = model.name
    report.notes += [*model.notes, mode, *_warnings(job, report)]
    return report


def _warnings(job: Job, report: Report) -> Iterator[str]:
    if any(region.eager for region in report.regions):
        yield "Part of the model runs outside graphs, so a real step takes more time and memory."
    weights = [weight for region in report.regions for weight in region.graphs.weights]
    if (growth := _growth(weights)) <= _HARMLESS_GROWTH:
        return
    worst = max(weights, key=lambda weight: weight.padded_numel - weight.numel)
    yield f"Padding makes the weights {growth:.1f} times as large."
    yield f"No dimension of a weight of shape {list(worst.shape)} divides well among {worst.ranks} ranks."
    for each in range(job.ranks // job.replicas - 1, 1, -1):
        divides = job.ranks % each == each % (job.expert_ranks or 1) == 0
        if divides and _growth([_on(each, weight) for weight in weights]) <= _HARMLESS_GROWTH:
            secondary = None if each % (job.secondary_ranks or 1) else job.secondary_ranks
            flags = replace(job, replicas=job.ranks // each, secondary_ranks=secondary).flags(job)
            yield f"For less padding, try {' '.join(flags)}. Only {each} ranks then share a weight."
            return


def _on(ranks: int, weight: Layout) -> Layout:
    ranks //= weight.expert_ranks
    return replace(weight, ranks=ranks, cut=choose_cut(weight.shape, ranks))


def _growth(weights: list[Layout]) -> float:
    return sum(weight.padded_numel for weight in weights) / sum(weight.numel for weight in weights)
