#!/usr/bin/env python3
"""Times the start of large jobs on simulated nodes, and prints Markdown.

The nodes are network namespaces, so this needs root.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
LAUNCHERS = REPOSITORY / "tests/launchers"
PER_NODE = 8
LARGE = 65536


def run(command: list[str | Path], variables: dict[str, str]) -> str:
    environment = os.environ | {"FARSIDE_GPU": "none"} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def spread(values: list[float], digits: int) -> str:
    return " / ".join(f"{value:.{digits}f}" for value in [statistics.mean(values), max(values), values[0]])


def large(ours: Path, out: Path, sizes: list[int]) -> None:
    run([ours / "oshcc", "-O2", LAUNCHERS / "job.c", "-o", out / "job"], {})
    print("Per rank, as mean / most / rank 0's:\n")
    print("| processes | nodes | after an all-reduce of | seconds from `main` | MiB (PSS) | descriptors |")
    print("|---|---|---|---|---|---|")
    for size in sizes:
        nodes = size // PER_NODE
        launch = f"farside run -n {PER_NODE} --nodes {nodes} --node-rank {{}} --rendezvous node0:7000"
        job = f"job init sum measure barrier sums={LARGE} measure finalize"
        script = f"seq 0 {nodes - 1} | xargs -P 0 -I {{}} on-node node{{}} {launch} {job}"
        variables = {"PATH": f"{ours}:{out}:{os.environ['PATH']}", "NCCL_SOCKET_IFNAME": "eth0"}
        lines = run([LAUNCHERS / "with-nodes", str(nodes), "sh", "-c", script], variables).splitlines()
        if sum(f"sum {size * (size + 1) // 2}," in line for line in lines) != size:
            sys.exit(f"a sum of {size} processes is wrong: {lines}")
        # By rank, and then by time.
        rows = sorted([float(word) for word in line.split()[1:]] for line in lines if line.startswith("measured"))
        for stage, name in enumerate(["8 bytes", f"{8 * LARGE >> 10} KiB"]):
            _, seconds, descriptors, kib = (list(column) for column in zip(*rows[stage::2], strict=True))
            cells = [spread(seconds, 2), spread([it / 1024 for it in kib], 1), spread(descriptors, 0)]
            print(f"| {size} | {nodes} | {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 64, 256], help="numbers of processes")
    parser.add_argument("--tree", type=Path, default=REPOSITORY / "build", help="farside's")
    options = parser.parse_args()
    if any(size % PER_NODE or not 0 < size <= 200 * PER_NODE for size in options.sizes):
        parser.error(f"each size must be a multiple of {PER_NODE}, up to {200 * PER_NODE}")
    ours, out = options.tree.resolve() / "bin", options.tree.resolve() / "benches"
    if not (ours / "farside").exists():
        parser.error(f"{options.tree} holds no farside: run make")
    out.mkdir(exist_ok=True)
    large(ours, out, options.sizes)


if __name__ == "__main__":
    main()
