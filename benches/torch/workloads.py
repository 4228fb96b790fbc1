#!/usr/bin/env python3
"""Times two PyTorch workloads on farside and on the vendor's library, compares their results, and prints Markdown.

They are an FSDP training step, and the decode step of a tensor-parallel transformer under a CUDA graph. Both libraries'
ranks are started at once and take turns. docs/performance-torch.md has the method.
"""

import argparse
import contextlib
import faulthandler
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]
# For both libraries. The last is what lets NCCL, from 2.30 on, put several ranks on a GPU.
ENVIRONMENT = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
# The libraries round their sums of bf16 at different points.
TOLERANCE = 0.05
# The steps that the profiler times.
PROFILED = 3


def serve(pipe: Connection, number: int, options: argparse.Namespace) -> None:
    """A rank's process. Only ranks import PyTorch, which takes seconds."""
    sys.dont_write_bytecode = True
    from rank import Rank

    preloaded = os.environ["LD_PRELOAD"]
    if preloaded not in Path("/proc/self/maps").read_text():
        sys.exit(f"{preloaded} could not be preloaded")
    rank = Rank(number, max(options.ranks), not options.rehearse)
    with contextlib.suppress(EOFError):
        while True:
            method, *arguments = pipe.recv()
            faulthandler.dump_traceback_later(options.patience, exit=True)
            pipe.send(getattr(rank, method)(*arguments))
            faulthandler.cancel_dump_traceback_later()


class Job:
    """The ranks of one library."""

    def __init__(self, library: Path, options: argparse.Namespace) -> None:
        self.library, self.pipes = library, list[Connection]()
        os.environ["LD_PRELOAD"] = str(library.resolve())
        context = multiprocessing.get_context("spawn")
        for number in range(max(options.ranks)):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, number, options), daemon=True).start()
            theirs.close()
            self.pipes.append(ours)

    def call(self, *request: object) -> list[Any]:
        """Has every rank call a method of `Rank`, and gives their answers."""
        answers: dict[object, Any] = {}
        try:
            for pipe in self.pipes:
                pipe.send(request)
            while late := [pipe for pipe in self.pipes if pipe not in answers]:
                ready = wait(late)
                answers |= {pipe: pipe.recv() for pipe in late if pipe in ready}
        except (EOFError, OSError):
            sys.exit(f"a rank on {self.library} ended during {request}")
        return [answers[pipe] for pipe in self.pipes]


def in_turns(jobs: list[Job], turns: int, counts: dict[str, int]) -> list[dict[str, float]]:
    """Each job's seconds for each kind of step: the median over the turns of the slowest rank's."""
    seconds: dict[tuple[Job, str], list[float]] = {(job, name): [] for job in jobs for name in counts}
    for turn in range(turns):
        for job in jobs[:: -1 if turn % 2 else 1]:
            for name, count in counts.items():
                seconds[job, name].append(max(job.call("time", name, count)))
    return [{name: statistics.median(seconds[job, name]) for name in counts} for job in jobs]


def row(title: str, values: list[float], digits: int) -> None:
    own, peer = values
    ratio = f"{peer / own:.2f}" if own > 0 and peer > 0 else ""
    print(f"| {title} | {own:.{digits}f} | {peer:.{digits}f} | {ratio} |", flush=True)


def agree(own: list[float], peer: list[float], sound: bool) -> bool:
    distance = math.dist(own, peer) / math.hypot(*peer)
    right = sound and distance < TOLERANCE
    print(f"| - distance between the results | {distance:.1e} | | {'agree' if right else 'WRONG'} |", flush=True)
    return right


def training(jobs: list[Job], tokens: int, store: str | None, options: argparse.Namespace) -> bool:
    """With a `store` it comes first and makes the communicators, so that what they take is counted."""
    taken, pooled = [], []
    for number, job in enumerate(jobs):
        before = statistics.mean(used for used, _ in job.call("memory"))
        if store:
            job.call("join", f"{store}/{number}")
        if options.only != "decoding":
            job.call("prepare_training", tokens)
            job.call("time", "step", 2)
        used, pool = (statistics.mean(column) for column in zip(*job.call("memory"), strict=True))
        taken.append((used - before) / 2**20)
        pooled.append(pool / 2**20)
    if options.only == "decoding":
        return True
    times = in_turns(jobs, options.turns, {"step": 2})
    row(f"FSDP on {max(options.ranks)} ranks, {tokens} tokens each: a step, ms", [1e3 * it["step"] for it in times], 1)
    if store:
        row("- GPU memory of a rank, MiB", taken, 0)
        row("- of that, outside PyTorch's pool", [all_ - pool for all_, pool in zip(taken, pooled, strict=True)], 0)
    own, peer = ([statistics.mean(step) for step in zip(*job.call("finish"), strict=True)] for job in jobs)
    row(f"- loss after {len(own)} steps, from {own[0]:.4f}", [own[-1], peer[-1]], 4)
    # What training changed is compared: the losses themselves are close whatever the gradients were.
    return agree([own[0] - loss for loss in own], [peer[0] - loss for loss in peer], own[-1] < own[0])


def decoding(jobs: list[Job], ranks: int, batch: int, turns: int) -> bool:
    for job in jobs:
        job.call("prepare_decoding", ranks, batch)
    times = in_turns(jobs, turns, {"step": 10, "without": 10, "only": 30})
    row(f"decoding on {ranks} ranks, batch {batch}: a step, µs", [1e6 * it["step"] for it in times], 0)
    row("- what its all-reduces add", [1e6 * (it["step"] - it["without"]) for it in times], 0)
    row("- its all-reduces alone", [1e6 * it["only"] for it in times], 0)
    calls = [list(zip(*job.call("gaps", PROFILED)[:ranks], strict=True)) for job in jobs]
    row("- time in communication", [sum(map(statistics.mean, it)) / PROFILED for it in calls], 0)
    row("- of that, on the rank that came last", [sum(map(min, it)) / PROFILED for it in calls], 0)
    own, peer = (job.call("finish")[:ranks] for job in jobs)
    return agree(own[0], peer[0], all(output == own[0] for output in own))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="the vendor's libnccl.so.2 or librccl.so.1")
    parser.add_argument("--tree", type=Path, default=REPOSITORY / "build", help="farside's")
    parser.add_argument("--ranks", type=int, nargs="+", choices=[2, 4, 8], default=[2, 4], help="FSDP takes the most")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16], help="sequences that are decoded at once")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 256], help="of each rank in a training step")
    parser.add_argument("--only", choices=["training", "decoding"])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--blocks", type=int, default=16, help="NCCL_MAX_CTAS; on one GPU, at most 128 for all ranks")
    parser.add_argument("--patience", type=float, default=60, help="seconds after which a rank counts as hung")
    parser.add_argument("--rehearse", action="store_true", help="run toy models on CPUs and Gloo, to try this program")
    parser.add_argument("--launched", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    launcher = options.tree / "bin/farside"
    libraries = [
        options.tree / "lib" / ("librccl.so.1" if "rccl" in options.peer.name else "libnccl.so.2"),
        options.peer,
    ]
    if missing := [path for path in [launcher, *libraries] if not path.is_file()]:
        parser.error(f"{missing[0]} is not a file")
    if min(options.turns, options.blocks, options.patience, *options.batches, *options.tokens) <= 0:
        parser.error("numbers must be above 0")
    if not options.launched:  # The launcher provides MPS, and ends the ranks whatever happens.
        mps = "never" if options.rehearse else "always"
        os.execv(launcher, [launcher, "run", "--mps", mps, sys.executable, *sys.argv, "--launched"])

    os.environ.update(ENVIRONMENT, NCCL_MAX_CTAS=str(options.blocks), OMP_NUM_THREADS="1")
    jobs = [Job(library, options) for library in libraries]
    for job in jobs:
        job.call("wait")
    print("| | farside | peer | peer / farside |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as store:
        right = [training(jobs, n, None if at else store, options) for at, n in enumerate(options.tokens)]
        if options.only != "training":
            right += [decoding(jobs, n, batch, options.turns) for n in options.ranks for batch in options.batches]
        for job in jobs:
            job.call("leave")
    return int(not all(right))


if __name__ == "__main__":
    sys.exit(main())
