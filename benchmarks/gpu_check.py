"""Makes the most of a few minutes on one GPU: the CUDA tests, and then two races. All results go into one JSON file."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).parents[1]
RACES = {
    "64 ranks": ["--ranks", "64"],
    "autocast": ["--ranks", "8", "--tokens", "4096", "--hf"],
}
# So many sets of ranks share the card at once. They spend most of their time on the host.
_TEST_WORKERS = 6
_TESTS = "tests/test_cuda.py", "tests/kernels/test_attention.py"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--json", type=Path, default=Path("gpu-check.json"), help="it is written again after each part")
    add("--seconds", type=float, default=540, help="the most that all parts may take")
    add("--hollow", action="store_true", help="rehearse: the races on the hollow GPU, and the tests on emulated ones")
    add("--tests", default="", help="only the tests whose names match this, as for pytest's -k")
    args, flags = parser.parse_known_args()
    deadline = time.monotonic() + args.seconds
    if not args.hollow and not torch.cuda.is_available():
        parser.error("this needs a GPU. --hollow rehearses it without one.")
    args.json.parent.mkdir(parents=True, exist_ok=True)
    results = {"torch": torch.__version__, "device": "hollow" if args.hollow else torch.cuda.get_device_name()}
    parts = results["parts"] = {}
    with tempfile.TemporaryDirectory() as folder:
        for left, name in zip(range(len(RACES) + 1, 0, -1), ("tests", *RACES)):
            # A part that hangs leaves the others their shares of the time.
            seconds, file = (deadline - time.monotonic()) * min(1, 1.3 / left), Path(folder, str(left))
            if name == "tests":
                parts[name] = _tests(args, file, seconds)
            else:
                parts[name] = _race([*RACES[name], *flags, *["--hollow"] * args.hollow], file, seconds)
            args.json.write_text(json.dumps(results, indent=1))
            print(f"{name}: {parts[name]['status']} in {parts[name]['seconds']} s", flush=True)
    sys.exit(any(part["status"] != "passed" for part in parts.values()))


def _tests(args: argparse.Namespace, file: Path, seconds: float) -> dict[str, Any]:
    workers = ["-n", str(min(_TEST_WORKERS, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
    result = _run(
        ["pytest", *_TESTS, "-v", "-m", "not slow", "-k", args.tests, f"--junitxml={file}", *workers], seconds
    )
    cases = ElementTree.parse(file).iter("testcase") if file.exists() else ()
    return result | {"results": {case.get("name"): {one.tag: one.text for one in case} or "passed" for case in cases}}


def _race(flags: list[str], file: Path, seconds: float) -> dict[str, Any]:
    result = _run(["benchmarks.one_gpu.race", "fsdp2_compiled", "yafsdp", "--json", str(file), *flags], seconds)
    return result | {"results": json.loads(file.read_text()) if file.exists() else {}}


def _run(command: list[str], seconds: float) -> dict[str, Any]:
    """No process that it starts outlives it."""
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdout": output, "stderr": subprocess.STDOUT}
        with subprocess.Popen([sys.executable, "-um", *command], cwd=ROOT, start_new_session=True, **streams) as child:
            try:
                status = "failed" if child.wait(max(seconds, 0)) else "passed"
            except subprocess.TimeoutExpired:
                status = "out of time"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        output.seek(0)
        return {"status": status, "seconds": round(time.monotonic() - began), "output": output.read()[-8000:]}


if __name__ == "__main__":
    main()
