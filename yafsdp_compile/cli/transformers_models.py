"""Builds a model other than a plain Llama from its config, with transformers.

A config's numbers may ask that library for any amount of memory or time, so its code runs under limits.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import resource
import signal
import textwrap
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile.cli.parts import Parts
from yafsdp_compile.names import size

MOST_BYTES, MOST_SECONDS = 2**30, 30.0
_USAGE = Path("/proc/self/statm")
_REMEDY = "Look in it for a count that is far too large."
# A config can name code and attention kernels to download, and quantization that meta tensors cannot have.
_DROPPED = ("auto_map", "quantization_config", "attn_implementation", "experts_implementation")


class _OutOfTime(BaseException):
    """No `except Exception` on the way may swallow it."""


@contextlib.contextmanager
def capped(task: str) -> Iterator[None]:
    """Raises `ValueError` if the block takes too much processor time or, on Linux, too much further memory."""

    def stop(*_: object) -> None:
        raise _OutOfTime

    limits, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGPROF, stop)
    try:
        try:
            if _USAGE.exists():
                most = int(_USAGE.read_text().split()[5]) * resource.getpagesize() + MOST_BYTES
                most = min(one for one in (most, *limits) if one != resource.RLIM_INFINITY)
                resource.setrlimit(resource.RLIMIT_DATA, (most, limits[1]))
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS, 1)
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_DATA, limits)
            signal.signal(signal.SIGPROF, handler)
    except _OutOfTime:
        raise ValueError(f"{task} takes more than {MOST_SECONDS:.0f} s, the limit. {_REMEDY}") from None
    except Exception as error:
        if any(isinstance(cause, MemoryError) for cause in causes(error)):
            raise ValueError(f"{task} takes more than {size(MOST_BYTES)}, the limit. {_REMEDY}") from None
        raise


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that led to it, the first cause last."""
    while error is not None:
        yield error
        error = error.__context__


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """torch and transformers log an error at length before they raise it."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def language_model(stored: dict[str, Any]) -> dict[str, Any]:
    """The `text_config` of a model of several parts, in full: files leave out what equals the defaults."""
    kind = _config_class(stored["model_type"])
    inner = {key: one for key, one in stored["text_config"].items() if (key, one) != ("model_type", None)}
    inner_kind = _config_class(inner["model_type"]) if inner.get("model_type") else kind.sub_configs.get("text_config")
    with capped("reading it"):
        try:
            config = kind.from_dict({**_settings(stored, kind), "text_config": _settings(inner, inner_kind)})
            text = config.text_config.to_dict()
        except Exception as error:
            raise refusal("read its 'text_config'", error) from None
    # The head belongs to the outer model.
    if (tied := getattr(config, "tie_word_embeddings", None)) is not None:
        text["tie_word_embeddings"] = tied
    return text


def _config_class(kind: str) -> Any:
    try:
        # What is slow to import comes in here, before any limit applies.
        import transformers.modeling_utils
    except ImportError:
        raise ValueError(
            f"this {kind!r} model needs transformers. Run `pip install 'yafsdp-compile[transformers]'`."
        ) from None
    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} has no model type {kind!r}, and code that comes with "
            f"a model is never run. Upgrade transformers, or call yafsdp_compile.explain on the model."
        )
    return transformers.CONFIG_MAPPING[kind]


def _settings(stored: dict[str, Any], kind: Any) -> dict[str, Any]:
    kept = {key: value for key, value in stored.items() if key.lstrip("_") not in _DROPPED}
    return {key: copy.deepcopy(value) for key, value in kept.items() if value is not None or _keeps_null(kind, key)}


def _keeps_null(kind: Any, key: str) -> bool:
    """A null counts as left out, unless it means something to the class, or a default size would stand in for it."""
    if type(getattr(kind, key, None)) is int:
        return True
    try:
        kind(**{key: None})
    except Exception:
        return False
    return True


def refusal(task: str, error: BaseException) -> ValueError:
    reason = textwrap.shorten(str(error), 200, placeholder=" [...]").rstrip(".")
    if isinstance(error, KeyError):
        reason = f"it does not know the value {reason}"
    return ValueError(
        f"transformers cannot {task}: {reason}. Correct the config, or call yafsdp_compile.explain on the model."
    )


def assumed_kernels(stored: dict[str, Any]) -> Iterator[str]:
    """Notes on layers for which a run may have faster kernels than the code that is traced."""
    kind, layers = stored["model_type"], str(stored.get("layer_types"))
    if kind.startswith("llama4"):
        yield "Every expert is priced for every token, as transformers runs Llama 4. Other kernels are faster."
    if "linear_attention" in layers or "mamba" in layers + kind or kind == "qwen3_next":
        yield (
            "Linear attention and state-space layers are priced as plain PyTorch code, and the gated delta rule as "
            "its products alone. With flash-linear-attention or mamba-ssm installed, a run takes less memory."
        )


class _WithHead(nn.Module):
    """The language model of one with several parts, where transformers has no class for just that."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.model, self.config, table = backbone, backbone.config, backbone.get_input_embeddings()
        self.lm_head = nn.Linear(self.config.hidden_size, self.config.vocab_size, bias=False)
        if getattr(self.config, "tie_word_embeddings", False):
            self.lm_head.weight = table.weight

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def forward(self, tokens: Tensor, **keywords: Any) -> Tensor:
        return self.lm_head(self.model(input_ids=tokens, **keywords).last_hidden_state)


def from_config(stored: dict[str, Any], is_part: bool = False) -> Callable[[], Parts]:
    """A function that builds the model. It `is_part` if it comes from a `text_config`."""
    kind = _config_class(stored["model_type"])
    import transformers

    # Defaults would silently stand in for the sizes of a truncated file.
    names = kind.attribute_map
    for key in ("hidden_size", "num_hidden_layers", "vocab_size"):
        if stored.get(key) is None and stored.get(names.get(key)) is None:
            raise ValueError(f"it lacks {names.get(key, key)!r}. Give the full config of a causal language model.")
    with capped("reading it"):
        settings = _settings(stored, kind)

    def build() -> Parts:
        try:
            config = kind.from_dict(copy.deepcopy(settings))
            with torch.device("meta"):
                if is_part and kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                    backbone = getattr(transformers, kind.__name__.removesuffix("Config") + "Model")(config)
                    model: Any = _WithHead(backbone)
                else:
                    model = backbone = transformers.AutoModelForCausalLM.from_config(
                        config, dtype=torch.float32, trust_remote_code=False
                    )
        except Exception as error:
            raise refusal("build a causal language model from it", error) from None
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        blocks = next((module for module in lists if len(module) == config.num_hidden_layers), None)
        if blocks is None or (head := model.get_output_embeddings()) is None:
            raise ValueError("it is not a list of layers with a head. Call yafsdp_compile.explain on the model.")
        if model.config._attn_implementation == "sdpa":
            # Unable to see that nothing is padded, transformers would build a full mask. It builds none for an
            # attention function that it does not know.
            transformers.AttentionInterface.register("maskless", transformers.AttentionInterface()["sdpa"])
            backbone.set_attn_implementation("maskless")
        return Parts(model.train(), list(blocks), head)

    return build
