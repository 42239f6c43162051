"""`yafsdp run`: runs a training script as it is, and gives it our trainers where it imports the stock ones.

Only the script's own import statements are answered differently. No library is changed.
"""

from __future__ import annotations

import argparse
import builtins
import importlib.util
import os
import runpy
import sys
import types
from pathlib import Path
from typing import Any

from yafsdp_compile import integrations
from yafsdp_compile.integrations.settings import VARIABLE, Settings
from yafsdp_compile.progress import say
from yafsdp_compile.sharding import registry

_LIBRARIES = ("accelerate", "transformers", "trl")


def run(arguments: argparse.Namespace) -> int:
    if arguments.settings is not None:
        os.environ[VARIABLE] = str(Path(arguments.settings).expanduser().absolute())
    # A mistake in the file is found before the script has loaded anything.
    Settings(None, None)
    script = arguments.script
    if not (is_file := Path(script).is_file()) and not _is_module(script):
        raise ValueError(f"{script!r} is neither a file nor a module. TRL's scripts are such as trl.scripts.dpo.")
    sys.argv = [script, *arguments.arguments]
    names = {"__builtins__": {**vars(builtins), "__import__": _import}}
    try:
        if is_file:
            sys.path.insert(0, str(Path(script).absolute().parent))
            runpy.run_path(script, names, "__main__")
        else:
            runpy.run_module(script, names, "__main__", alter_sys=True)
    except Exception:
        # The script's own errors need their tracebacks.
        sys.excepthook(*sys.exc_info())
        return 1
    if not _given and not registry.marked_modules():
        say(f"yafsdp run: nothing was sharded, since {script} itself imports no Trainer and no Accelerator.")
    return 0


_given: list[type] = []


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    module = builtins.__import__(name, globals, locals, fromlist, level)
    if level or name.partition(".")[0] not in _LIBRARIES:
        return module
    view = types.ModuleType(module.__name__)
    vars(view).update(__spec__=module.__spec__, __getattr__=lambda attribute: _ours(getattr(module, attribute)))
    return view


def _ours(value: Any) -> Any:
    stock = {(kind.__module__, kind.__name__) for kind in value.__mro__} if isinstance(value, type) else set()
    if ("transformers.trainer", "Trainer") in stock:
        _given.append(integrations.adapt(value))
    elif ("accelerate.accelerator", "Accelerator") in stock:
        _given.append(integrations.Accelerator)
    else:
        return value
    return _given[-1]
