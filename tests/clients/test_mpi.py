"""Open MPI 4 and 5 and MPICH."""

import json
import re

import pytest

from harness import ANNOUNCEMENT, PROGRAMS, TRANSPORTS, Job, peer, run
from launchers import PYTHON, open_mpi_4, open_mpi_5_python

# How many of mpi4py's tests pass on UCX 1.22, and what is left out because it hangs there.
PASSED_ON_UCX = {"ompi": 1954, "mpich": 2044}
HANGS_ON_UCX = {"ompi": ["-e", "test_util_sync"], "mpich": ["-x", "testDistgraphcomm"]}
# Open MPI's UCX layer supports neither revoking nor communicators from groups.
FAILS_ON_UCX = {"ompi": r"\.testRevoke$|\.TestIntercommCreateFromGroups\.", "mpich": r"^$"}


def mpi4py(mpi, directory, *options, timeout):
    """Runs the suite on two ranks, and returns the number of tests that the first passed."""
    suite = [PROGRAMS / "mpi4py_suite.py", directory, peer("mpi4py/test/main.py"), "-v"]
    with Job(*PYTHON[mpi](2), *suite, *options) as job:
        assert job.process.wait(timeout) == 0
        # Some tests spawn further processes.
        assert len(set(ANNOUNCEMENT.findall(job.output))) >= 2, "Ferrux did not answer"
    ranks = [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]
    print(ranks)
    failed = [name for rank in ranks for name in rank["failed"]]
    assert not [name for name in failed if not re.search(FAILS_ON_UCX[mpi], name)]
    return ranks[0]["passed"]


@pytest.mark.long
@pytest.mark.parametrize("mpi", PYTHON)
def test_all_of_mpi4py(mpi, tmp_path):
    assert mpi4py(mpi, tmp_path, *HANGS_ON_UCX[mpi], timeout=1800) >= PASSED_ON_UCX[mpi]


@pytest.mark.parametrize("mpi", PYTHON)
def test_part_of_mpi4py(mpi, tmp_path):
    modules = r"test_(p2p_obj|p2p_obj_matched|cco_obj|request|threads|util_pkl5|win)\.py"
    assert mpi4py(mpi, tmp_path, "-i", modules, timeout=300) >= 200


def test_mutexes_on_open_mpi_5():
    """These hang with `osc ucx` alone, so they check the choice that ferrux-run makes."""
    launcher = open_mpi_5_python(2, windows=None)
    output = run(*launcher, "-B", peer("mpi4py/test/main.py"), "-i", "test_util_sync", processes=2)
    assert output.count("Ran 78 tests") == 2


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("mpi", PYTHON)
def test_four_ranks(mpi, transport):
    command = [*PYTHON[mpi](4), PROGRAMS / "mpi_exchange.py"]
    output = run(*command, processes=4, env={"UCX_TLS": TRANSPORTS[transport]})
    assert output.count(" verified") == 4


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_netpipe_on_open_mpi_4(transport):
    command = [*open_mpi_4(2), "NPopenmpi", "-i", "-u", 1 << 20, "-n", 5, "-p", 0]
    output = run(*command, processes=2, env={"UCX_TLS": TRANSPORTS[transport]})
    assert output.count("Integrity check passed") == 36
