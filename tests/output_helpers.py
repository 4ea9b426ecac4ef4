"""Fault injection for output tests: SIGKILL at a given step, a full disk, and directory snapshots."""

import os
import resource
import signal
import sys
import traceback
import warnings
from contextlib import contextmanager
from itertools import count

import torch

FILE_EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"}


def read_tree(directory):
    """Return the content of every entry, hidden ones included, by relative path."""
    return {
        str(path.relative_to(directory)): path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()
        for path in directory.rglob("*")
    }


def start_fork(function):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if process_id := os.fork():
            return process_id
    try:
        torch.set_num_threads(1)
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def wait_for_exit_code(process_id):
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])


def run_until_killed(function, step):
    """Run `function` in a process that gets SIGKILL before its file operation `step`. Return whether it did."""
    counter = count()

    def kill_at_step(event, arguments):
        if event in FILE_EVENTS and next(counter) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    exit_code = wait_for_exit_code(start_fork(lambda: (sys.addaudithook(kill_at_step), function())))
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0


@contextmanager
def limit_file_size(byte_count):
    """Make a write fail partway, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
