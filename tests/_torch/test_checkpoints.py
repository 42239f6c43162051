"""What we rely on in the private parts of `torch.save` and `torch.distributed.checkpoint`."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp

from yafsdp_compile._torch import checkpoints


class Spy:
    """Notes the file at the time when a shard would be pickled."""

    def __init__(self):
        self.files = []

    def __reduce_ex__(self, protocol):
        self.files.append(checkpoints.file_being_saved())
        return int, ()


@pytest.mark.parametrize("zipped", [True, False])
def test_an_object_learns_which_file_torch_saves_it_to(tmp_path, zipped):
    spy, path, buffer = Spy(), tmp_path / "saved.pt", io.BytesIO()
    with path.open("wb") as opened:
        for file in (path, str(path), opened, buffer):
            torch.save({"deep": [spy]}, file, _use_new_zipfile_serialization=zipped)
    # A `Path` must arrive as a string, or two paths with one name would count as the same file.
    assert spy.files == [str(path), str(path), opened, buffer]


def test_other_pickles_and_other_threads_have_no_file():
    class Waiting:
        def __reduce_ex__(self, protocol):
            with ThreadPoolExecutor() as pool:
                return bytes, (pool.submit(pickle.dumps, spy).result(),)

    pickle.dumps(spy := Spy())
    torch.save(Waiting(), io.BytesIO())
    assert spy.files == [None, None]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_entries_have_the_paths_that_torch_gives_them_and_come_together_again(tmp_path):
    state = {"state": {"a.b": {"step": torch.ones(())}}, "groups": [{"betas": (0.5, 0.9), "params": ["a.b"]}]}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    paths = dcp.FileSystemReader(tmp_path).read_metadata().planner_data
    leaves = dict(checkpoints.leaves(state))
    assert {".".join(map(str, path)): path for path in leaves} == paths
    assert checkpoints.unflatten({key: leaves[path] for key, path in paths.items()}, paths) == state
