"""Run the tests in optax's wheel on JAX, and on Murni through the `jax` alias, and compare.

    python conformance/optax_suite.py [--sample N] [--files WORD ...] [--jobs N] [--results DIR]

Each file runs in a process of its own, which is started again after a crash or a test that takes too long. With
--results, outcomes are kept there and only the missing ones are run. The status is 1 if Murni passes less than 95%
of the tests that pass on JAX. Needs optax, absl-py and scikit-learn.
"""

import argparse
import collections
import concurrent.futures
import faulthandler
import importlib
import importlib.util
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import traceback
import unittest
from pathlib import Path

TARGET = 0.95
LEFT_OUT = {
    "needs flax": re.compile(r"^\s*(import|from) flax\b", re.MULTILINE),
    "needs several devices": re.compile(r"jax\.make_mesh\("),
}
IMPORT = "(import)"  # Stands for a test while a file is being loaded.


def leaves(suite):
    for item in suite:
        yield from leaves(item) if isinstance(item, unittest.TestSuite) else [item]


def read(log):
    """The last record of each test in a log."""
    records = map(json.loads, log.read_text().splitlines()) if log.exists() else []
    return {record["test"]: record for record in records}


def cause(text):
    """The line of a traceback that names the exception."""
    frames_removed = [line for line in text.rpartition("most recent call last):")[2].splitlines() if line[:1].strip()]
    return " ".join(frames_removed[:2])[:200]


def work(module, log, sample, limit):
    """Run the tests of `module` that `log` lacks. Each is first logged as a crash, which its outcome then replaces."""

    def write(test, outcome, **more):
        with log.open("a") as stream:
            print(json.dumps({"test": test, "outcome": outcome, **more}), file=stream)

    done = read(log)
    write(IMPORT, "fail", cause="the process died on import")
    try:
        importlib.import_module("absl.flags").FLAGS.mark_as_parsed()
        tests = list(leaves(unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(module))))
    except Exception:
        write(IMPORT, "fail", cause=cause(traceback.format_exc()), detail=traceback.format_exc())
        return
    write(IMPORT, "loaded")
    chosen = sorted(random.Random(0).sample(range(len(tests)), min(sample or len(tests), len(tests))))
    for test in (tests[number] for number in chosen):
        name = f"{type(test).__name__}.{test._testMethodName}"
        if name in done:
            continue
        write(name, "fail", cause=f"the process died, or the test ran for more than {limit} s")
        result, start = unittest.TestResult(), time.perf_counter()
        faulthandler.dump_traceback_later(limit, exit=True)
        unittest.TestSuite([test]).run(result)
        faulthandler.cancel_dump_traceback_later()
        seconds = round(time.perf_counter() - start, 2)
        if faults := result.errors + result.failures:
            write(name, "fail", cause=cause(faults[0][1]), detail=f"{test}\n{faults[0][1]}", seconds=seconds)
        else:
            write(name, "skip" if result.skipped else "pass", seconds=seconds)


def run(framework, module, options):
    """The outcomes of one file on one framework."""
    log = options.results / f"{framework}-{module}.jsonl"
    launcher = ["-m", "murni", "run", "--jax"] if framework == "murni" else []
    settings = ["--sample", str(options.sample), "--limit", str(options.limit)]
    command = [sys.executable, *launcher, __file__, "--work", module, str(log), *settings]
    while True:
        before = len(read(log))
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
        records = read(log)
        if not records:
            sys.exit(f"{framework} could not start:\n{done.stderr}")
        if done.returncode == 0 or len(records) == before:
            return records


def compare(module, options):
    """For each test that passes on JAX, why it does not on Murni, or None."""
    theirs, ours = run("jax", module, options), run("murni", module, options)
    if theirs[IMPORT]["outcome"] == "fail":
        sys.exit(f"{module} does not load on JAX: {theirs[IMPORT]['cause']}")
    verdicts = {}
    for test in (test for test, record in theirs.items() if record["outcome"] == "pass"):
        record = ours.get(test, ours[IMPORT])
        verdicts[f"{module} {test}"] = None if record["outcome"] == "pass" else record.get("cause", "it did not run")
    print(f"{module}: {list(verdicts.values()).count(None)} of {len(verdicts)}", flush=True)
    return verdicts


def modules(words):
    root = Path(importlib.util.find_spec("optax").origin).parent
    for path in sorted(root.rglob("*_test.py")):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        if not words or any(word in module for word in words):
            if reason := next((why for why, pattern in LEFT_OUT.items() if pattern.search(path.read_text())), None):
                print(f"{module}: left out, as it {reason}")
            else:
                yield module


def report(verdicts):
    by_cause = collections.defaultdict(list)
    for test, why in verdicts.items():
        if why is not None:
            by_cause[re.sub(r"\d[\d.e+-]*", "N", why)].append(test)
    for why, tests in sorted(by_cause.items(), key=lambda item: -len(item[1])):
        print(f"\n{len(tests)} x {why}", *tests[:5], sep="\n    ")
    passed = list(verdicts.values()).count(None)
    ratio = passed / max(len(verdicts), 1)
    print(f"\nMurni passes {passed} of the {len(verdicts)} tests that pass on JAX: {ratio:.1%}")
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sample", type=int, default=0, help="run this many tests of each file, a seeded choice")
    parser.add_argument("--files", nargs="*", help="only the modules whose names contain one of these words")
    parser.add_argument("--jobs", type=int, default=1, help="how many files run at once")
    parser.add_argument("--limit", type=int, default=600, help="the seconds that one test may take")
    parser.add_argument("--results", type=Path, help="where outcomes are kept; delete murni-* there to run it again")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options.work[0], Path(options.work[1]), options.sample, options.limit)
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        options.results = (options.results or Path(scratch)).resolve()
        options.results.mkdir(parents=True, exist_ok=True)
        parts = pool.map(lambda module: compare(module, options), list(modules(options.files)))
        return int(report({test: why for part in parts for test, why in part.items()}) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
