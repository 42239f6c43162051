"""No rank holds the whole model. `python -m tests.weights.test_memory` prints the figures in the docs."""

import resource
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.weights.models import on_meta
from yafsdp_compile.llama import Llama, LlamaShape
from yafsdp_compile.testing import run_ranks
from yafsdp_compile.weights import export, exporting, initialize, load

pytest.importorskip("safetensors.torch")

MIB = 2**20


def _peak():
    """The most memory that this process has had resident, mapped files included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _peaks(shape, folder, file_bytes, from_folder):
    # A small model goes first, so that code which loads on first use is not counted.
    for size, path in ((LlamaShape(8, 1, 2, 8, 8), folder / "small"), (shape, folder / "large")):
        model = on_meta(Llama, size)
        start = _peak()
        if from_folder:
            load(model, path)
            peaks = {"load": _peak() - start}
        else:
            initialize(model)
            peaks = {"initialize": _peak() - start}
            with mock.patch.object(exporting, "FILE_BYTES", file_bytes):
                export(model, path)
            peaks["export"] = _peak() - start
    return {"model": sum(4 * p.numel() for p in model.parameters()), **peaks}


def measure(shape, world_size, folder, file_bytes):
    """For each rank, the model's bytes and how far each call raised the peak, its shards included."""
    runs = [run_ranks(_peaks, world_size, shape, folder, file_bytes, loads, timeout=240) for loads in (0, 1)]
    return [{**made, **loaded} for made, loaded in zip(*runs)]


@pytest.mark.long
def test_no_rank_holds_the_whole_model(tmp_path):
    for peaks in measure(LlamaShape(512, 8, 8, 1408, 1024), 4, tmp_path, 8 * MIB):
        for call, limit in (("initialize", 0.4), ("load", 0.4), ("export", 0.75)):
            assert 0.15 < peaks[call] / peaks["model"] < limit, (call, peaks)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        large = LlamaShape(width=2048, layers=12, heads=16, mlp=5632, vocabulary=16000)
        for rank, found in enumerate(measure(large, 4, Path(scratch), exporting.FILE_BYTES)):
            print(f"rank {rank}:", ", ".join(f"{name} {size / MIB:.0f} MiB" for name, size in found.items()))
