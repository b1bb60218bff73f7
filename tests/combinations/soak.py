"""Run every combination of features, and random programs with guard pages round every buffer.

    PYTHONPATH=tests python -m combinations.soak [JOB ...]

Each outcome goes to the journal at once, so that a run that was stopped or had failures can be resumed: the next one
skips what has passed, unless you name it. A whole run without a failure deletes the journal.
Exit status 1: there was a wrong answer, an error or a crash.
"""

import argparse
import itertools
import json
import os
import queue
import sys
import tempfile
import threading
from pathlib import Path

from combinations import matrix
from combinations.workers import outcomes
from tqdm import tqdm

CASES, PROGRAMS = 42, 400  # For one worker, which takes seconds to start.


def batches(jobs):
    """Runtimes with jobs for them, mixed, so that a run that is cut short has tried some of everything."""
    by_runtime = {runtime: [] for runtime in ("programs", *matrix.CHOICES.runtime)}
    for job in jobs:
        by_runtime["programs" if job.isdecimal() else matrix.Case(*job.split("/")).runtime].append(job)
    cut = [
        (start / len(own), "native" if runtime == "programs" else runtime, own[start : start + size])
        for runtime, own in by_runtime.items()
        for size in [PROGRAMS if runtime == "programs" else CASES]
        for start in range(0, len(own), size)
    ]
    return [(runtime, own) for _, runtime, own in sorted(cut)]


def in_parallel(count, work, folder):
    """The outcomes of the batches in `work`, from `count` workers at a time."""
    finished, waiting = queue.SimpleQueue(), iter(work)

    def serve():
        try:
            for runtime, jobs in waiting:
                for outcome in outcomes(runtime, jobs, folder):
                    finished.put(outcome)
        finally:
            finished.put(None)

    for _ in range(count):
        threading.Thread(target=serve, daemon=True).start()
    return itertools.chain.from_iterable(iter(finished.get, None) for _ in range(count))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", metavar="JOB", help="a seed, or choices such as mlp/mpi; by default all")
    parser.add_argument("--programs", type=int, default=20_000, help="how many seeds (default %(default)s)")
    parser.add_argument("--journal", type=Path, default=Path(".soak_cache/journal.jsonl"), help="default %(default)s")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="at a time (default %(default)s)")
    options = parser.parse_args()
    cases = sorted(matrix.product(), key=lambda case: (case.model, case.layout))  # Neighbours share compiled code.
    seeds = [str(seed) for seed in range(options.programs)]
    if options.only:
        seeds = [job for job in options.only if job.isdecimal()]
        wanted = [set(job.split("/")) for job in options.only if not job.isdecimal()]
        if not all(any(choices <= {*case} for case in cases) for choices in wanted):
            parser.error(f"give at most one choice of each kind: {matrix.CHOICES}")
        cases = [case for case in cases if any(choices <= {*case} for choices in wanted)]
    jobs = [*map(str, cases), *seeds]

    os.environ.setdefault("MURNI_VERIFY", "1")
    options.journal.parent.mkdir(parents=True, exist_ok=True)
    with options.journal.open("a+") as journal, tempfile.TemporaryDirectory() as folder:
        os.environ["MURNI_CACHE_DIR"] = str(Path(folder, "cache"))
        journal.seek(0)
        problems = dict(json.loads(line) for line in journal)
        left = [job for job in jobs if options.only or problems.get(job, "untried")]
        matrix.prepare(Path(folder), {job.split("/")[0] for job in left if not job.isdecimal()})
        with tqdm(total=len(jobs), initial=len(jobs) - len(left), unit="job", smoothing=0) as progress:
            for job, problem in in_parallel(options.workers, batches(left), folder):
                problems[job] = problem
                print(json.dumps([job, problem]), file=journal, flush=True)
                if problem:
                    progress.write(f"FAILED {job}\n{problem}")
                progress.update()
    failed = [job for job in jobs if problems.get(job, "untried")]
    print(f"{len(cases)} combinations and {len(seeds)} programs; {len(failed)} failed", *failed)
    if not failed and not options.only:
        options.journal.unlink()
    return int(bool(failed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
