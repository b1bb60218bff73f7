"""Lists or runs a library's tests with pytest, for suites.py, which gives the job as JSON on the standard input.

Each file runs in a forked process, which is started again after a crash or a test that takes too long.
"""

import collections
import contextlib
import gc
import importlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

PATIENCE = 20  # A test that waits uses no processor time. It is stopped after this many times its limit.


def read(log):
    """The last record of each name in a log."""
    records = map(json.loads, log.read_text().splitlines()) if log.exists() else []
    return {record["name"]: record for record in records}


def write(log, name, **fields):
    with log.open("a") as stream:
        stream.write(json.dumps({"name": name, **fields}) + "\n")


def cause(report):
    """The line that names the last exception, and the one after it."""
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    text = report.longreprtext.rpartition("most recent call last):")[2].splitlines()
    lines = [line[1:].strip() for line in text if line.startswith("E ")] or [x for x in text if x[:1].strip()]
    return " ".join(lines[:2])[:200]


def named(items):
    """Pytest's names for parameters depend on the framework's objects, so those are numbered instead."""
    seen = collections.Counter()
    for item in items:
        name = item.nodeid
        if hasattr(item, "callspec"):
            function = name.partition("[")[0]
            name = f"{function}[{seen[function]}]"
            seen[function] += 1
        yield name, item


def seed():
    """Some tests draw from the global generators. Both frameworks must meet the same numbers."""
    random.seed(0)
    np.random.seed(0)


class Lister:
    """A pytest plugin that logs the tests of each file."""

    def __init__(self, log, files):
        self.log, self.records = log, {file: {"tests": []} for file in files}

    def pytest_collectreport(self, report):
        if not report.passed and report.nodeid in self.records:
            self.records[report.nodeid]["cause"] = cause(report)

    def pytest_collection_finish(self, session):
        for name, _ in named(session.items):
            self.records[name.partition("::")[0]]["tests"].append(name)
        for file, record in self.records.items():
            write(self.log, file, **record)


class Runner:
    """A pytest plugin that runs the chosen tests of one file. It tells a pipe when each starts, and how it ends."""

    def __init__(self, pipe, tests, limit):
        self.pipe, self.tests, self.limit, self.reports = pipe, set(tests), limit, []

    def tell(self, name, **fields):
        print(json.dumps([name, fields]), file=self.pipe, flush=True)

    def pytest_collectreport(self, report):
        for name in () if report.passed else self.tests:
            self.tell(name, outcome="fail", cause=cause(report), detail=report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        # Some names quote a class, such as `jax.numpy.float32`.
        chosen = {name.replace("<class 'jax.", "<class 'murni."): name for name in self.tests}
        chosen |= {name: name for name in self.tests}
        self.names = {item: chosen[name] for name, item in named(items) if name in chosen}
        items[:] = self.names

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        name, start, self.reports = self.names[item], time.process_time(), []
        self.tell(name)
        seed()
        signal.setitimer(signal.ITIMER_PROF, self.limit)
        signal.alarm(PATIENCE * self.limit)
        result = yield
        seconds = round(time.process_time() - start, 2)
        if faults := [report for report in self.reports if report.failed]:
            self.tell(name, outcome="fail", cause=cause(faults[0]), detail=faults[0].longreprtext, seconds=seconds)
        elif skips := [report for report in self.reports if report.skipped]:
            self.tell(name, outcome="skip", cause=cause(skips[0]), seconds=seconds)
        else:
            self.tell(name, outcome="pass", seconds=seconds)
        return result


def run_pytest(files, config, plugin, *more):
    importlib.import_module("absl.testing.absltest").FLAGS.mark_as_parsed()
    seed()
    options = ["-c", config, "--rootdir=.", "--confcutdir=.", "-p", "no:cacheprovider", "--assert=plain", "--tb=native"]
    return pytest.main([*options, "--color=no", "--continue-on-collection-errors", *more, *files], [plugin])


def run_file(tests, log, config, limit):
    """Log an outcome for each of `tests`."""
    while tests:
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                signal.alarm(PATIENCE * limit)
                run_pytest([tests[0].partition("::")[0]], config, Runner(os.fdopen(writing, "w"), tests, limit))
            finally:
                os._exit(0)
        os.close(writing)
        started, ended = [], set()
        with os.fdopen(reading) as pipe:
            for name, fields in map(json.loads, pipe):
                if fields:
                    write(log, name, **fields)
                    ended.add(name)
                else:
                    started.append(name)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status in (-signal.SIGPROF, -signal.SIGALRM):
            why = f"it ran for more than {limit} s"
        else:
            why = f"the process died with status {status}" if status else "it did not run"
        for name in set(started or tests) - ended:
            write(log, name, outcome="fail", cause=why)
            ended.add(name)
        tests = [name for name in tests if name not in ended]


def refuse_network(*_, **__):
    raise OSError("The conformance suites run without the network.")


def main():
    job = json.load(sys.stdin)
    socket.getaddrinfo = socket.socket.connect = socket.socket.connect_ex = refuse_network
    log = Path(job["log"])
    if "files" in job:
        run_pytest(job["files"], job["config"], Lister(log, job["files"]), "--collect-only", "-qq")
        return
    for module in ["absl.testing.parameterized", *job["preload"]]:
        with contextlib.suppress(Exception):  # Each file then reports it.
            importlib.import_module(module)
    if "jaxlib" in sys.modules and sys.modules["jax._src.xla_bridge"].backends_are_initialized():
        # XLA's threads do not survive a fork, so each file must pay for its own imports.
        subprocess.run([sys.executable, __file__], input=json.dumps(job | {"preload": []}), text=True, check=True)
        return
    gc.freeze()  # Or a collection in each child would copy every page.
    for tests in job["groups"]:
        run_file(tests, log, job["config"], job["limit"])


if __name__ == "__main__":
    main()
