"""The extra OpenMP team exists exactly while the monitored thread waits for a core."""

import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from gaussiantoken.utils import contention

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and GNU OpenMP")


def list_thread_ids():
    return set(Path("/proc/self/task").iterdir())


def wait_for_new_threads(initial_ids, is_expected_count):
    deadline = time.monotonic() + 30
    while not is_expected_count(len(list_thread_ids() - initial_ids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_extra_team_follows_the_contention(monkeypatch):
    is_busy = threading.Event()

    def sample_wait_fractions(stats_path, stop_event):
        while not stop_event.wait(0.01):
            yield 0.4 * is_busy.is_set()

    monkeypatch.setattr(contention, "_sample_wait_fractions", sample_wait_fractions)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    initial_ids = list_thread_ids()
    with contention.adapt_spinning():
        for _ in range(2):
            is_busy.clear()
            wait_for_new_threads(initial_ids, lambda count: count == 1)
            is_busy.set()
            wait_for_new_threads(initial_ids, lambda count: count >= 3)
    wait_for_new_threads(initial_ids, lambda count: count == 0)


def test_wait_fractions_come_from_the_second_field(tmp_path, monkeypatch):
    path, clock = tmp_path / "schedstat", iter([1000, 2000])

    class StopEvent:
        def wait(self, seconds):
            path.write_text("9000 350 7")

    path.write_text("5000 100 3")
    monkeypatch.setattr(time, "monotonic_ns", lambda: next(clock))
    assert next(contention._sample_wait_fractions(path, StopEvent())) == 0.25
