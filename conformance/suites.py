"""Run the tests that JAX's libraries ship on Murni, through the `jax` alias, and compare with JAX.

    python conformance/suites.py [--only LIBRARY ...] [--tests N | --sample N] [--files WORD ...] [--results DIR]

JAX lists a library's tests, and the sample is those whose names have the smallest hashes. Each runs on Murni, and on
JAX too unless it passed. The share is Murni's passes, over those and the tests that only JAX passes. The status is 1
if a library's share is below 95%. Needs benchmarks/libraries/requirements.txt, and the one in this folder.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import suite_worker

TARGET = 0.95
DOWNLOADS = "downloads data"


@dataclasses.dataclass(frozen=True)
class Suite:
    distribution: str
    preload: str  # The modules that most of its files import.
    files: str  # A pattern, from site-packages or from the top of the sdist.
    tests: int  # The size of its sample, or 0 for all.
    limit: int = 30  # The seconds of processor time that one test may take.
    sdist_config: str | None = None  # If the tests are only in the sdist: its file of pytest's settings.
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # Why, and a pattern for the files' paths.


SUITES = {
    "chex": Suite("chex", "chex", "chex/**/*_test.py", 0),
    "flax": Suite(
        "flax",
        "flax.linen flax.nnx optax",
        "tests/**/*_test.py",
        0,
        sdist_config="pyproject.toml",
        # As in its run_all_tests.sh.
        environment={"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_NUMPY_RANK_PROMOTION": "raise"},
    ),
    "haiku": Suite("dm-haiku", "haiku", "haiku/**/*_test.py", 400),
    "distrax": Suite("distrax", "distrax scipy.stats haiku", "distrax/**/*_test.py", 1200),
    "numpyro": Suite(
        "numpyro",
        "numpyro scipy.stats",
        "test/**/test_*.py",
        1200,
        sdist_config="pyproject.toml",
        left_out={DOWNLOADS: "test_example"},
    ),
    "blackjax": Suite("blackjax", "blackjax chex", "tests/**/test_*.py", 200, sdist_config="pytest.ini"),
    "jax-md": Suite(
        "jax-md",
        "jax_md netCDF4",
        "tests/*_test.py",
        150,
        sdist_config="pyproject.toml",
        environment={
            "JAX_ENABLE_X64": "1"
        },  # Some files set it as they load, and that changes which tests others have.
        left_out={DOWNLOADS: "uma_e2e|uma_pretrained"},
    ),
    "mjx": Suite("mujoco-mjx", "mujoco.mjx", "mujoco/mjx/**/*_test.py", 100, left_out={"needs Warp": "/warp/"}),
    "optax": Suite(
        "optax",
        "optax",
        "optax/**/*_test.py",
        0,
        limit=600,
        left_out={"needs flax": "/(linear_algebra|_accumulation)_test", "needs several devices": "sharding_test"},
    ),
}


def locate(suite, sources):
    """The folder that the suite's files are under. An sdist is fetched once, and its own code is left packed."""
    installed = importlib.metadata.distribution(suite.distribution)
    if not suite.sdist_config:
        return Path(installed.locate_file(""))
    top = f"{suite.distribution.replace('-', '_')}-{installed.version}"
    if not (sources / top).exists():
        if not (archive := sources / f"{top}.tar.gz").exists():
            wanted = ["--no-binary", suite.distribution, f"{suite.distribution}=={installed.version}"]
            subprocess.run(
                [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", sources, *wanted], check=True
            )
        parts = (f"{top}/{suite.files.partition('/')[0]}/", f"{top}/{suite.sdist_config}", f"{top}/examples/data/")
        with tarfile.open(archive) as tar, tempfile.TemporaryDirectory(dir=sources) as scratch:
            tar.extractall(scratch, [member for member in tar if member.name.startswith(parts)], filter="data")
            Path(scratch, top).rename(sources / top)
    return sources / top


def choose(tests, count):
    """A sample that depends on the names alone, and holds every smaller one."""
    return sorted(tests, key=lambda test: hashlib.sha256(test.encode()).digest())[: count or None]


def file_of(test):
    return test.partition("::")[0]


class Library:
    """One suite, and the outcomes that are stored for it."""

    def __init__(self, name, options):
        self.name, self.suite, self.options = name, SUITES[name], options
        self.root = locate(self.suite, options.sources)

    def log(self, kind):
        return self.options.results / f"{kind}-{self.name}.jsonl"

    def work(self, framework, kind, **job):
        job |= {"log": str(self.log(kind)), "config": self.suite.sdist_config or os.devnull}
        launcher = ["-m", "murni", "run", "--jax"] if framework == "murni" else []
        fixed = {"JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": "0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            [sys.executable, *launcher, suite_worker.__file__],
            input=json.dumps(job),
            capture_output=True,
            text=True,
            errors="replace",
            cwd=self.root,
            env=os.environ | fixed | self.suite.environment,
        )
        if done.returncode:
            sys.exit(f"{self.name} could not run on {framework}:\n{done.stderr[-4000:]}")

    def files(self):
        for path in sorted(self.root.glob(self.suite.files)):
            file = path.relative_to(self.root).as_posix()
            if not self.options.files or any(word in file.replace("/", ".") for word in self.options.files):
                if why := next((why for why, paths in self.suite.left_out.items() if re.search(paths, file)), None):
                    print(f"{self.name} {file}: left out, as it {why}")
                else:
                    yield file

    def tests(self):
        """The tests of each file. JAX lists them, so that one that Murni cannot load still counts."""
        files = list(self.files())
        if missing := sorted(set(files) - set(suite_worker.read(self.log("tests")))):
            self.work("jax", "tests", files=missing)
        listed = suite_worker.read(self.log("tests"))
        for file in files:
            if "cause" in listed[file]:
                print(f"{self.name} {file}: does not load on JAX: {listed[file]['cause']}")
        return [listed[file]["tests"] for file in files]

    def outcomes(self, framework, tests, again=False):
        """The record of each test, after running those that have none."""
        stored = suite_worker.read(self.log(framework))
        by_file = collections.defaultdict(list)
        for test in sorted(tests):
            if test not in stored or (again and stored[test]["outcome"] != "pass"):
                by_file[file_of(test)].append(test)
        groups, jobs = list(by_file.values()), self.options.jobs
        settings = {"preload": self.suite.preload.split(), "limit": self.options.limit or self.suite.limit}
        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            shares = filter(None, (groups[n::jobs] for n in range(jobs)))
            list(pool.map(lambda share: self.work(framework, framework, groups=share, **settings), shares))
        stored = suite_worker.read(self.log(framework))
        return {test: stored[test] for test in tests}

    def compare(self):
        """Print the failures by cause. Gives how many tests there are, were run, count, and pass on Murni."""
        by_file = self.tests()
        every = [test for tests in by_file for test in tests]
        if self.options.sample is None:
            sample = choose(every, self.suite.tests if self.options.tests is None else self.options.tests)
        else:
            sample = [test for tests in by_file for test in choose(tests, self.options.sample)]
        ours = self.outcomes("murni", sample, self.options.again)
        theirs = self.outcomes("jax", [test for test in sample if ours[test]["outcome"] != "pass"])
        by_cause = collections.defaultdict(list)
        for test in (test for test, record in theirs.items() if record["outcome"] == "pass"):
            by_cause[re.sub(r"\b\d[\d.e+-]*", "N", ours[test]["cause"])].append(test)
        for why, tests in sorted(by_cause.items(), key=lambda item: -len(item[1])):
            print(f"{self.name}: {len(tests)} x {why}", *tests[:5], sep="\n    ", flush=True)
        passed = len(sample) - len(theirs)
        return len(every), len(sample), passed + sum(map(len, by_cause.values())), passed


def report(figures):
    """Print the table. Gives whether every library that has tests to run meets the target."""
    print(f"\n{'Library':10}{'Tests':>8}{'Run':>8}{'Count':>8}{'Pass':>8}{'Share':>8}")
    shares = []
    for name, (every, run, counted, passed) in figures.items():
        if every:
            shares.append(passed / max(counted, 1))
            print(f"{name:10}{every:8}{run:8}{counted:8}{passed:8}{shares[-1]:8.1%}")
    return min(shares, default=0) >= TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES), help="only these libraries")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--tests", type=int, help="run this many tests of each library, or all with 0")
    size.add_argument("--sample", type=int, help="run this many tests of each file, or all with 0")
    parser.add_argument("--files", nargs="*", help="only the modules whose names contain one of these words")
    parser.add_argument("--jobs", type=int, default=1, help="how many files run at once")
    parser.add_argument("--limit", type=int, help="the seconds of processor time that one test may take")
    parser.add_argument("--results", type=Path, help="where outcomes are kept; delete murni-* there to run it again")
    parser.add_argument("--again", action="store_true", help="run again the tests that Murni did not pass")
    parser.add_argument("--sources", type=Path, default=Path(sys.prefix, "sdists"), help="where sdists are kept")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.results, options.sources = (options.results or Path(scratch)).resolve(), options.sources.resolve()
        options.results.mkdir(parents=True, exist_ok=True)
        return int(not report({name: Library(name, options).compare() for name in options.only}))


if __name__ == "__main__":
    sys.exit(main())
