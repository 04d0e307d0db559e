"""NIXL and UCXX, from their wheels."""

import os
import re
import sys

import pytest

from harness import ISOLATED, PROGRAMS, TRANSPORTS, loopback_bytes, run

NIXL = [sys.executable, PROGRAMS / "nixl_transfer.py", "--repeats", 2]


def test_nixl_stays_on_shared_memory():
    before = loopback_bytes()
    output = run(*NIXL, processes=2, env={"UCX_PROTO_INFO": "y"})
    assert "8 transfers verified" in output
    choices = re.findall(r"^ +\d+ \.\. .*", output, re.MULTILINE)
    assert choices and not [line for line in choices if "tcp" in line]
    if ISOLATED:
        assert loopback_bytes() - before < 1 << 16


def test_nixl_over_tcp():
    output = run(*NIXL, processes=2, env={"UCX_TLS": TRANSPORTS["tcp"]})
    assert "8 transfers verified" in output


@pytest.mark.parametrize("one_cpu", [False, True], ids=["free", "one_cpu"])
@pytest.mark.parametrize("progress", ["thread", "blocking", "polling"])
def test_ucxx_listener_and_echo(progress, one_cpu):
    # On one CPU the sender never helps, so a rendezvous is copied within the receiver's call.
    pinned = ["taskset", "-c", min(os.sched_getaffinity(0))] if one_cpu else []
    command = [*pinned, sys.executable, PROGRAMS / "ucxx_echo.py"]
    assert "4 sizes verified" in run(*command, processes=2, env={"UCXPY_PROGRESS_MODE": progress})
