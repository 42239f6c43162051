"""Fetches a model's config from the Hugging Face Hub, and nothing else."""

from __future__ import annotations

import re
from pathlib import Path


def is_hub_name(source: str) -> bool:
    """`owner/model`, where no folder has the owner's name."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)) and not Path(source).parent.exists()


def fetch_config(name: str) -> Path:
    """The file in huggingface_hub's cache, which also serves without a network."""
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
