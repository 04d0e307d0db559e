"""The MPIs' command lines. Choosing UCX and preloading Ferrux is left to ferrux-run."""

import shutil

import pytest

from harness import peer

# There may be fewer cores than ranks, so idle ranks have to give theirs up.
OPEN_MPI_OPTIONS = [
    *("--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "mpi_yield_when_idle", "1"),
]
MPICH_OPTIONS = [
    *("-genv", "MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1"),
    *("-genv", "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "1000"),
]


def open_mpi_4(ranks, *options):
    if not shutil.which("NPopenmpi"):
        pytest.skip("needs Debian's openmpi-bin and netpipe-openmpi")
    return ["mpirun.openmpi", *OPEN_MPI_OPTIONS, *options, "-n", ranks]


def open_mpi_5_python(ranks, *options, windows="ucx"):
    """By default all windows go through the library, where ferrux-run lets some use `sm`."""
    launcher = peer("ompi/bin/mpirun")
    options += ("--mca", "osc", windows) if windows else ()
    return [launcher, *OPEN_MPI_OPTIONS, *options, "-n", ranks, peer("ompi/bin/python")]


def mpich_python(ranks, *options):
    launcher = peer("mpich/bin/mpiexec")
    return [launcher, *MPICH_OPTIONS, *options, "-n", ranks, peer("mpich/bin/python")]


PYTHON = {"ompi": open_mpi_5_python, "mpich": mpich_python}
