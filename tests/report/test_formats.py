import os

import pytest

from yafsdp_compile.report.formats import write_file


def test_a_file_is_replaced_whole_or_not_at_all_and_nothing_else_is_touched(tmp_path):
    path, other = tmp_path / "a [*] plan.json", tmp_path / "model.safetensors"
    other.write_text("weights")
    write_file(path, "first")
    write_file(path, "second")
    with pytest.raises(UnicodeEncodeError):
        write_file(path, "\ud800")
    assert {one: one.read_text() for one in tmp_path.iterdir()} == {path: "second", other: "weights"}


def test_a_link_and_a_pipe_are_written_through(tmp_path):
    link, pipe = tmp_path / "link", tmp_path / "pipe"
    link.symlink_to(tmp_path / "target")
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        for path in (link, pipe):
            write_file(path, "text")
        assert reader.read() == link.readlink().read_text() == "text"
