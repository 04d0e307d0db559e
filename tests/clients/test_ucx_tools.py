"""UCX's own benchmark and its storage demo."""

import re
import subprocess

import pytest

from harness import TRANSPORTS, Job, free_port, peer, run

ATOMIC = re.compile("add|swap")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_ucp_test_of_perftest(transport, tmp_path):
    perftest = peer("ucx/bin/ucx_perftest")
    usage = subprocess.run([perftest, "-h"], capture_output=True, text=True, check=False).stdout
    tests = re.findall(r"(\w+) - UCP ", usage)
    assert len(tests) == 15
    cases = [
        f"case_{test}_{size} -t {test} -s {size}\n"
        for test in tests
        for size in ([4, 8] if ATOMIC.search(test) else [8, 4096, 1 << 20])
    ]
    (tmp_path / "batch").write_text("".join(cases))

    port, env = free_port(), {"UCX_TLS": TRANSPORTS[transport]}
    command = [perftest, "-p", port, "-n", 20, "-w", 2, "-f", "-v", "-b", tmp_path / "batch"]
    with Job(*command, env=env) as server:
        server.wait_until_listening(port)
        output = run(*command, "127.0.0.1", env=env)
        server.finish()
    assert len(re.findall(r"^ *case_\w+, *20,", output, re.MULTILINE)) == len(cases)


@pytest.mark.parametrize("api", [[], ["-A"]], ids=["tag", "am"])
def test_io_demo(api):
    port = free_port()
    command = [peer("ucx/bin/io_demo"), "-p", port, "-q", "-d", "512:524288", *api]
    with Job(*command) as server:
        server.wait_until_listening(port)
        output = run(*command, "-o", "read,write", "-i", 200, "-w", 16, "127.0.0.1")
        server.assert_answered(1)
    assert "Client exit with status 'OK'" in output
