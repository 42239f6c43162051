"""What a kill would leave on the disk, without the cost of a new process for each."""

import os
import shutil
from unittest import mock


def states_during(save, folder):
    """Copies of the folder as a kill before each change to the disk would leave it, and then as it ends."""
    copies, is_copying = [], False

    def copy():
        nonlocal is_copying
        if not is_copying:
            is_copying = True
            copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-copy{len(copies)}")))
            is_copying = False

    def watched(function):
        return lambda *args, **kwargs: (copy(), function(*args, **kwargs))[1]

    names = "mkdir", "fsync", "rename", "replace", "unlink", "rmdir"
    with mock.patch.multiple(os, **{name: watched(getattr(os, name)) for name in names}):
        save()
    copy()
    return copies
