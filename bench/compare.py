#!/usr/bin/env python3
"""Runs one unmodified C program under several libraries or settings, by turns.

See docs/performance.md.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ANNOUNCEMENT = "answering UCX calls"
FERRUX = "Ferrux"
EXPORT_RANK = "-Wl,--export-dynamic-symbol=rank"  # The skeleton reads it.
SKELETONS = {"shm": "ucp", "tcp": "tcp"}
FORCED = {
    "eager": {"UCX_RNDV_THRESH": "inf"},
    "stream": {"UCX_RNDV_THRESH": "0", "UCX_RNDV_SCHEME": "am"},
    "copy": {"UCX_RNDV_THRESH": "0", "UCX_RNDV_SCHEME": "get_zcopy"},
    "shared": {"UCX_RNDV_THRESH": "0", "UCX_RNDV_SCHEME": "put_zcopy"},
}


@dataclass
class Side:
    name: str
    command: list[str]
    variables: dict[str, str]
    on_ferrux: bool

    def run(self, pattern: str, ranks: int, size: int, rounds: int) -> tuple[float, float]:
        """Returns the microseconds for each message, and the seconds for each round."""
        command = [*self.command, pattern, str(ranks), str(size), str(rounds)]
        variables = os.environ | self.variables
        done = subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=120, check=False
        )
        if done.returncode != 0:
            sys.exit(f"{self.name} failed: {' '.join(command)}\n{done.stdout}{done.stderr}")
        if done.stderr.count(ANNOUNCEMENT) != ranks * self.on_ferrux:
            sys.exit(f"The wrong library answered on {self.name}'s side:\n{done.stderr}")
        figures = re.findall(r"^([\d.e+-]+) ([\d.e+-]+)$", done.stdout, re.MULTILINE)
        return float(figures[0][0]), float(figures[0][1])


def sizes(text: str) -> list[int]:
    """Reads `8,4k` or `8..1M`, which doubles."""
    found = []
    for item in text.lower().replace(" ", "").split(","):
        ends = [
            int(end.rstrip("km")) << {"k": 10, "m": 20}.get(end[-1:], 0) for end in item.split("..")
        ]
        found += [ends[0] << shift for shift in range(31) if ends[0] << shift <= ends[-1]]
    return found


def build(options: argparse.Namespace, program: Path) -> None:
    """Builds what is missing, with the MPI or the UCX under --prefix."""
    port, library = ("on_mpi.c", "-lmpi") if options.mode == "mpi" else ("on_ucp.c", "-lucp")
    include, lib = options.prefix / "include", options.prefix / "lib"
    libraries = [library] if options.mode == "mpi" else [library, "-lucs"]
    flags = ["-O3", "-Wall", "-Wextra", "-Werror", f"-isystem{include}", f"-L{lib}"]
    sources = [HERE / "patterns.c", HERE / port]
    link = [*libraries, f"-Wl,-rpath,{lib}", "-Wl,--allow-shlib-undefined"]
    if not program.exists():
        subprocess.run(["cc", *flags, *sources, *link, EXPORT_RANK, "-o", program], check=True)
    if options.skeleton and not Path(f"{program}.{options.x}").exists():
        parts = ["mpi"] if options.mode == "mpi" else [SKELETONS[options.x], "rest"]
        shared = ["-std=gnu2x", "-shared", "-fPIC", *(f"{HERE}/skeleton_{it}.c" for it in parts)]
        subprocess.run(["cc", *flags, *shared, "-o", f"{program}.{options.x}"], check=True)


def sides(options: argparse.Namespace, program: Path) -> list[Side]:
    """Ferrux with default settings comes first."""
    common = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "all" if options.x == "shm" else "tcp,self"}
    launcher = []
    if options.mode == "mpi":
        launcher = [str(options.prefix / "bin/mpirun"), "-n", str(options.ranks)]
        launcher += ["--allow-run-as-root", "--map-by", ":HWTCPUS", "--bind-to", "hwthread"]
        common |= {"OMPI_MCA_pml": "ucx"}
        common |= {"OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any"}
        # No side uses libfabric, whose search for devices can add a second to each start.
        common |= {"OMPI_MCA_btl": "^ofi", "OMPI_MCA_mtl": "^ofi"}
    placed = []
    if options.crossing:
        perf = Path(options.ferrux_run).with_name("ferrux-perf")
        placed = [str(perf), "placed", options.crossing, "--"]
    preloaded = [*placed, str(options.ferrux_run), "--announce", *launcher, str(program)]
    command = [*placed, *launcher, str(program)]
    found = [Side(FERRUX, preloaded, common, True)]
    if options.mode == "selection":
        names = FORCED if options.x == "shm" else ["eager", "stream"]
        return found + [Side(name, preloaded, common | FORCED[name], True) for name in names]
    found.append(Side("UCX", command, common, False))
    if options.mode == "mpi" and options.x == "shm":
        own_path = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}
        found.append(Side("ob1", command, common | own_path, False))
    if options.skeleton:
        preload = f"LD_PRELOAD={program}.{options.x}"
        skeleton = [*placed, *launcher, "env", preload, str(program)]
        found.append(Side("skeleton", skeleton, common, False))
    return found


def measure(
    options: argparse.Namespace, all_sides: list[Side], pattern: str, size: int
) -> dict[str, list[float]]:
    trial = max(1, min(20, (1 << 18) // size))
    slowest = max(side.run(pattern, options.ranks, size, trial)[1] for side in all_sides[:2])
    rounds = max(2, int(options.time / slowest))
    times: dict[str, list[float]] = {side.name: [] for side in all_sides}
    for turn in range(options.runs):
        first = turn % len(all_sides)
        for side in all_sides[first:] + all_sides[:first]:
            times[side.name].append(side.run(pattern, options.ranks, size, rounds)[0])
    return times


def describe(times: dict[str, list[float]]) -> str:
    ours = statistics.median(times[FERRUX])
    cells = []
    for name, runs in times.items():
        median = statistics.median(runs)
        ratio = "" if name == FERRUX else f" {median / ours:5.2f}x"
        cells.append(f"{name} {median:9.4g} ({(max(runs) - min(runs)) / median:4.0%}){ratio}")
    return "   ".join(cells)


def has_skeleton(options: argparse.Namespace) -> bool:
    is_ping_pong = options.t == ["latency"]
    if options.x == "tcp":
        return bool(options.mode == "ucp" and is_ping_pong)
    fits = {
        "ucp": is_ping_pong or max(options.s) <= (4096 if options.ranks == 2 else 8),
        # In between, an all-to-all packs more blocks together than a slot holds.
        "mpi": options.ranks <= 16 and all(size == 8 or size >= 1 << 16 for size in options.s),
    }
    return bool(fits.get(options.mode))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Prints each side's median microseconds a message, the range of its runs, "
        "and its time over Ferrux's.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add(
        "mode",
        choices=["ucp", "mpi", "selection"],
        help="beside UCX; on Open MPI, beside UCX and ob1; beside each forced protocol",
    )
    add("prefix", type=Path, help="where UCX, or Open MPI 5, is installed")
    add(
        "-t",
        type=lambda text: text.lower().replace(" ", "").split(","),
        default="latency,stream",
        help="latency, stream, both, busy, alltoall, allreduce",
    )
    add("-s", type=sizes, default="8,4k,64k,1M", help="sizes: 8,4k or 8..1M, which doubles")
    add("-x", choices=["shm", "tcp"], default="shm", help="the transport")
    add("--ranks", type=int, default=2, help="processes; a stream is from all others to one")
    add("--runs", type=int, default=5, help="how many times each side runs")
    add("--time", type=float, default=0.2, help="about how many seconds a run takes")
    add("--crossing", help="as for `ferrux-perf compare`, between the first two CPUs: ..80ns")
    add("--skeleton", action="store_true", help="also run the least that can do the work")
    add("--ferrux-run", default=HERE.parent / "target/release/ferrux-run", help="the launcher")
    add("--program", type=Path, help="where to keep the C program; it is built if missing")
    add("--json", action="store_true", help="print each row's runs as one line of JSON")
    options = parser.parse_args()
    options.prefix = options.prefix.resolve()
    if not Path(options.ferrux_run).is_file():
        parser.error(f"there is no {options.ferrux_run}; run `cargo build --release`")
    if options.runs < 1:
        parser.error("--runs takes 1 or more")
    if options.skeleton and not has_skeleton(options):
        parser.error(
            "--skeleton needs the mode ucp with -s 8 (up to 4k on two ranks, any with -t latency), "
            "or mpi with up to 16 ranks and sizes of 8 or from 64k; on tcp, only ucp -t latency"
        )
    return options


def main() -> None:
    options = parse()
    with tempfile.TemporaryDirectory() as scratch:
        program = (options.program or Path(scratch, "patterns")).resolve()
        build(options, program)
        all_sides = sides(options, program)
        for pattern in options.t:
            for size in options.s:
                times = measure(options, all_sides, pattern, size)
                row = {"format": 1, "pattern": pattern, "size": size, "runs_us": times}
                line = f"{options.x} {pattern:9} {size:8}   {describe(times)}"
                print(json.dumps(row) if options.json else line, flush=True)


if __name__ == "__main__":
    main()
