"""ferrux-run itself."""

import os
import shutil
import subprocess

import pytest

from harness import FERRUX_RUN, ISOLATED, PROGRAMS, peer, run
from launchers import mpich_python, open_mpi_4, open_mpi_5_python


def ferrux_run(*arguments, program=FERRUX_RUN, **env):
    command, env = [program, *arguments], os.environ | env
    return subprocess.run(command, env=env, capture_output=True, timeout=60, check=False)


def variables(**env):
    lines = ferrux_run("--dry-run", **env).stdout.decode().splitlines()
    return dict(line.split("=", 1) for line in lines)


def test_arguments_and_the_exit_status_pass_through():
    arguments = [b"-n", b"--announce", b"", b"a b", b"--", b"\xff"]
    result = ferrux_run("sh", "-c", 'printf "%s|" "$@"; exit 7', "sh", *arguments)
    assert (result.returncode, result.stdout) == (7, b"|".join(arguments) + b"|")


def test_a_command_that_cannot_run_is_named(tmp_path):
    for command, status in [("no-such-program", 127), (str(tmp_path), 126)]:
        result = ferrux_run(command)
        assert result.returncode == status and command.encode() in result.stderr


def test_the_users_variables_are_kept():
    library = variables()["LD_PRELOAD"]
    found = variables(LD_PRELOAD=f"libm.so.6:{library}", OMPI_MCA_osc="rdma", FERRUX_ANNOUNCE="y")
    assert found["LD_PRELOAD"] == f"{library}:libm.so.6"
    assert (found["OMPI_MCA_osc"], found["FERRUX_ANNOUNCE"]) == ("rdma", "y")


def test_nothing_is_announced_unasked():
    result = ferrux_run(peer("ucx/bin/ucx_info"), "-p", "-u", "t")
    assert b"answered by Ferrux" in result.stdout and not result.stderr


def test_another_libucp_is_never_taken_for_ours(tmp_path):
    if not (FERRUX_RUN.parent.parent / "lib/libucp.so.0").exists():
        pytest.skip("needs a ferrux-run from tools/install")
    for directory in ("bin", "lib"):
        (tmp_path / directory).mkdir()
    shutil.copy(peer("ucx/lib/libucp.so.0"), tmp_path / "lib")
    result = ferrux_run("true", program=shutil.copy(FERRUX_RUN, tmp_path / "bin"))
    assert result.returncode == 125 and b"tools/install" in result.stderr


# The launchers take this loopback address for another host, and reach it through the stand-in.
ELSEWHERE, SHELL = "127.0.0.2:2", PROGRAMS / "remote-shell"
# Users' own `-x` must go on working.
OPEN_MPI = ["--host", ELSEWHERE, "--mca", "plm_rsh_agent", SHELL, "-x", "UCX_NET_DEVICES"]
MPICH = ["-hosts", ELSEWHERE, "-launcher", "rsh", "-launcher-exec", SHELL, "-iface", "lo"]
REMOTE_MPI = "import os; assert os.environ['IS_REMOTE']; from mpi4py import MPI"


def test_open_mpi_4_preloads_on_other_hosts():
    netpipe = 'test "$IS_REMOTE" && exec NPopenmpi -u 1 -n 1 -p 0'
    run(*open_mpi_4(2, *OPEN_MPI), "sh", "-c", netpipe, processes=2)


@pytest.fixture
def network_device():
    """Open MPI 5's daemons do not start on a host that has only a loopback device."""
    if not ISOLATED:
        pytest.skip("needs a network namespace")
    for command in ["link add spare up type veth", "address add 192.0.2.1/24 dev spare"]:
        subprocess.run(["ip", *command.split()], check=True)
    yield
    subprocess.run(["ip", "link", "delete", "spare"], check=True)


def test_open_mpi_5_preloads_on_other_hosts(network_device):
    run(*open_mpi_5_python(2, *OPEN_MPI), "-c", REMOTE_MPI, processes=2)


def test_mpich_preloads_on_other_hosts():
    run(*mpich_python(2, *MPICH), "-c", REMOTE_MPI, processes=2)
