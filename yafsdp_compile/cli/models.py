"""The models that `yafsdp plan` knows: presets, and whatever a Hugging Face config describes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from yafsdp_compile.cli.parts import Parts, with_adapters
from yafsdp_compile.cli.transformers_models import assumed_kernels, capped, from_config, language_model, quietly
from yafsdp_compile.llama import Llama, LlamaShape
from yafsdp_compile.names import nearest

# Width, layers, heads, MLP width, vocabulary and key-value heads. Llama 2 34B was never released, so its
# shape is that of Code Llama 34B.
PRESETS = {
    "llama2-7b": LlamaShape(4096, 32, 32, 11008, 32000),
    "llama2-13b": LlamaShape(5120, 40, 40, 13824, 32000),
    "llama2-34b": LlamaShape(8192, 48, 64, 22016, 32000, 8),
    "llama2-70b": LlamaShape(8192, 80, 64, 28672, 32000, 8),
    "llama3-8b": LlamaShape(4096, 32, 32, 14336, 128256, 8),
    "llama3-70b": LlamaShape(8192, 80, 64, 28672, 128256, 8),
}
CODE_LLAMA_NOTE = "Llama 2 34B was never released, so its shape is taken from Code Llama 34B."

_LARGEST_FILE = 2**22
# Each is several times the largest in any released model.
_LIMITS = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model"), 2**17),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), 2**10),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_key_value_heads"), 2**12),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 2**12),
    "intermediate_size": 2**20,
    "vocab_size": 2**24,
    "head_dim": 2**13,
}
# transformers makes a list or a dict with so many entries, also for the parts that are left out of a plan.
_LENGTHS = {"num_labels": 2**17, "num_hidden_layers": _LIMITS["num_hidden_layers"]}
_MOST_PARAMETERS = 2**45


@dataclass(frozen=True)
class Model:
    """`build` makes it afresh on the meta device. `keywords` go into each call, beside the tokens.

    One that transformers builds has a `config`. It `has_run` unless it is faulty, or needs the values of its tensors.
    """

    name: str
    layers: int
    build: Callable[[], Parts]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    config: Path | None = None
    has_run: bool = True
    optimizer_bytes: int | None = None

    def trained_with(self, lora_rank: int | None, optimizer_bytes: int | None) -> Model:
        build = self.build if lora_rank is None else lambda: with_adapters(self.build(), lora_rank)
        return replace(self, build=build, optimizer_bytes=optimizer_bytes)


def find_model(source: str) -> Model:
    if (name := source.lower()) in PRESETS:
        return replace(_llama(name, PRESETS[name]), notes=(CODE_LLAMA_NOTE,) if name == "llama2-34b" else ())
    path = Path(source).expanduser()
    # A name on the Hub is `owner/model`, where no folder has the owner's name.
    if not path.parent.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        path = _fetch_config(source)
    if not source or not path.exists():
        raise ValueError(
            f"{source!r} is neither a preset nor a path. Did you mean {nearest(source, PRESETS)!r}? Give one "
            f"of {', '.join(PRESETS)}, a config.json on disk, or a name on the Hub such as openai-community/gpt2."
        )
    path = path / "config.json" if path.is_dir() else path
    try:
        with quietly():
            stored = _read_config(path)
            config = _checked(language_model(stored)) if (nested := bool(stored.get("text_config"))) else stored
            if config["model_type"] == "llama" and not (config.get("attention_bias") or config.get("mlp_bias")):
                model = _llama(source, _llama_shape(config))
                _check_size(model.build())
            else:
                model = _tried(source, path, from_config(config, nested))
    except ValueError as error:
        raise ValueError(f"Cannot use {path}: {error}") from None
    notes = [*assumed_kernels(config)]
    if nested:
        notes.append("Only the language model (text_config) is counted. Other parts, such as vision, are left out.")
    if stored.get("quantization_config"):
        notes.append("The config's quantization is left out.")
    return replace(model, notes=tuple(notes))


def _fetch_config(name: str) -> Path:
    """Nothing else is fetched. It lies in huggingface_hub's cache, which also serves without a network."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ValueError(
            f"{name!r} is no path, and a name on the Hub needs `pip install 'yafsdp-compile[transformers]'`."
        ) from None
    try:
        return Path(hf_hub_download(name, "config.json"))
    except errors.GatedRepoError:
        problem = "it is gated. Ask for access on its page, and log in with `hf auth login`"
    except errors.RepositoryNotFoundError:
        problem = "there is no such model, or it is private. Check the name, or log in with `hf auth login`"
    except errors.LocalEntryNotFoundError:
        problem = "the Hub cannot be reached or refuses it. Check the network, HF_HUB_OFFLINE and your access"
    except errors.EntryNotFoundError:
        problem = "the Hub has no such file for it. For an adapter, name its base model"
    except errors.HfHubHTTPError as error:
        problem = f"the Hub answered with status {error.response.status_code}. Check your access, or try again"
    raise ValueError(f"Cannot fetch the config.json of {name}: {problem}. A config.json on disk does too.")


def _tried(name: str, path: Path, build: Callable[[], Parts]) -> Model:
    keywords, has_run = {"use_cache": False}, False
    with capped("building its model"):
        parts = build()
    _check_size(parts)
    with capped("running its model on 16 tokens"), torch.no_grad():
        try:
            parts.model.bfloat16()(torch.empty(1, 16, dtype=torch.int64, device="meta"), **keywords)
            has_run = True
        except MemoryError:
            raise
        except Exception:
            # Tracing gets further than a call on the meta device, and has the last word.
            pass
    return Model(name, len(parts.blocks), build, keywords, config=path, has_run=has_run)


def _check_size(parts: Parts) -> None:
    if (count := sum(parameter.numel() for parameter in parts.model.parameters())) > _MOST_PARAMETERS:
        raise ValueError(f"it has {count:.1e} parameters, and the limit is {_MOST_PARAMETERS:.1e}. Check its sizes.")


def _llama(name: str, shape: LlamaShape) -> Model:
    def build() -> Parts:
        with torch.device("meta"):
            model = Llama(shape)
        return Parts(model, list(model.layers), model.head)

    return Model(name, shape.layers, build)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"{error.strerror}. Give a model's config.json, or the folder that holds it.") from None
    if len(data) > _LARGEST_FILE:
        raise ValueError("it is too large for a config. Give the model's config.json, not its weights.")
    try:
        # Given bytes, `json` recognises UTF-8, UTF-16 and UTF-32, with or without a byte order mark.
        return _checked(json.loads(data, object_pairs_hook=_unambiguous))
    except UnicodeDecodeError:
        raise ValueError("it is not Unicode text. Give the model's config.json, saved as UTF-8.") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error}). Correct it, or download it again.") from None


def _unambiguous(pairs: list[tuple[str, Any]]) -> Any:
    # That is how transformers saves what JSON has no number for.
    if pairs in ([("__float__", name)] for name in ("Infinity", "-Infinity", "NaN")):
        return float(pairs[0][1])
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value and key in (*_LIMITS, "model_type", "tie_word_embeddings"):
            raise ValueError(f"{key!r} is given twice, as {found[key]!r} and {value!r}. Keep one.")
        if key in _LENGTHS and isinstance(value, (int, float)) and value > _LENGTHS[key]:
            _whole_number(key, value, _LENGTHS[key])
        found[key] = value
    return found


def _checked(config: Any, nested: bool = False) -> dict[str, Any]:
    if not isinstance(config, dict):
        what = "'text_config'" if nested else "a config"
        raise ValueError(f"{what} is a JSON object, with keys such as 'hidden_size'.")
    if config.get("text_config") is not None:
        _checked(config["text_config"], nested=True)
    for key, limit in _LIMITS.items():
        if (value := config.get(key)) is None or (value == 0 and key.endswith("experts")):
            continue
        # Gemma 3n gives a width for each layer.
        if isinstance(value, list) and key == "intermediate_size" and config.get("model_type") != "llama":
            config[key] = [_whole_number(key, each, limit) for each in value]
        else:
            config[key] = _whole_number(key, value, limit)
    _check_proportions(config)
    for key in ("tie_word_embeddings", "attention_bias", "mlp_bias"):
        if config.get(key) not in (None, True, False):
            raise ValueError(f"{key!r} must be true or false, without quotes, not {config[key]!r:.40}.")
    if (kind := config.get("model_type")) is None and not nested:
        raise ValueError("""it lacks 'model_type'. Give the base model's config.json, or add "model_type": "llama".""")
    if not isinstance(kind, str | None):
        raise ValueError(f"'model_type' must be a name such as 'llama', not {kind!r:.40}.")
    return config


def _check_proportions(config: dict[str, Any]) -> None:
    """The usual slips, for which the model's own error would name no key."""
    heads, kv_heads = config.get("num_attention_heads"), config.get("num_key_value_heads")
    if heads and kv_heads and heads % kv_heads:
        raise ValueError(f"'num_attention_heads' ({heads}) must be a multiple of 'num_key_value_heads' ({kv_heads}).")
    chosen = config.get("num_experts_per_tok")
    for key in (key for key in _LIMITS if key.endswith("experts") and config.get(key)):
        if type(chosen) is int and not 1 <= chosen <= config[key]:
            raise ValueError(f"'num_experts_per_tok' ({chosen}) must be from 1 to {key!r} ({config[key]}).")


def _whole_number(key: str, given: Any, limit: int) -> int:
    value = int(given) if isinstance(given, str) and re.fullmatch(r"\s*[0-9]{1,12}\s*", given) else given
    if type(value) not in (int, float) or not 1 <= value <= limit or value != int(value):
        raise ValueError(f"{key!r} must be a whole number from 1 to {limit}, not {given!r:.40}.")
    return int(value)


def _llama_shape(config: dict[str, Any]) -> LlamaShape:
    keys = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")
    if missing := [key for key in keys if config.get(key) is None]:
        raise ValueError(f"it lacks {', '.join(map(repr, missing))}. Give the base model's full config.json.")
    width, layers, heads, mlp, vocabulary = (config[key] for key in keys)
    kv_heads, head_width = config.get("num_key_value_heads") or heads, config.get("head_dim")
    if head_width is None and width % heads:
        raise ValueError(f"'hidden_size' ({width}) must be a multiple of 'num_attention_heads' ({heads}).")
    if (head_width := head_width or width // heads) % 2:
        raise ValueError(f"rotary embeddings need heads of an even width, and these have {head_width}.")
    tied = bool(config.get("tie_word_embeddings"))
    return LlamaShape(width, layers, heads, mlp, vocabulary, kv_heads, head_width, tied)
