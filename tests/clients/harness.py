"""Starts programs through ferrux-run, with a deadline, and checks that Ferrux answered them."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).resolve().parent / "programs"
PEERS = Path(os.environ["FERRUX_TEST_PEERS"])
FERRUX_RUN = Path(os.environ["FERRUX_TEST_RUN"])
ISOLATED = "FERRUX_TEST_ISOLATED" in os.environ

ANNOUNCEMENT = re.compile(r"ferrux \S+: answering UCX calls in process (\d+)")
# With these, no other transport can stand in for the one under test.
TRANSPORTS = {"shm": "self,sm", "tcp": "self,tcp"}


def peer(path):
    """One of the peers' files. The test is skipped if it is not installed."""
    if not (PEERS / path).exists():
        pytest.skip(f"needs {PEERS / path}; see tests/clients/install-peers")
    return PEERS / path


class Job:
    """A command and everything that it starts. Leaving the `with` block ends them."""

    def __init__(self, *command, env=None, cwd=None, runner=FERRUX_RUN):
        self.scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.log = Path(self.scratch.name, "output")
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [runner, "--announce", *map(str, command)],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **(env or {})},
                cwd=cwd or self.scratch.name,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Launchers take their ranks with them if they are asked first.
        for how in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self.process.pid, how)
                self.process.wait(10)
        print(self.output[-20_000:])
        self.scratch.cleanup()

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until_listening(self, port):
        """Looks at the kernel's table, since a trial connection would count as the client."""
        listening = re.compile(rf":{port:04X} 0+:0000 0A ")
        deadline = time.monotonic() + 60
        while not any(listening.search(it.read_text()) for it in Path("/proc/net").glob("tcp*")):
            assert self.process.poll() is None, "the server ended"
            assert time.monotonic() < deadline, "the server does not listen"
            time.sleep(0.01)

    def assert_answered(self, processes):
        assert len(set(ANNOUNCEMENT.findall(self.output))) == processes, "Ferrux did not answer"

    def finish(self, processes=1, timeout=180):
        """Expects success, with Ferrux in this many processes. Returns the output."""
        assert self.process.wait(timeout) == 0
        self.assert_answered(processes)
        return self.output


def run(*command, processes=1, **options):
    with Job(*command, **options) as job:
        return job.finish(processes)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def loopback_bytes():
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())
