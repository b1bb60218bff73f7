"""Time a language model's first token from the start of a process, and weigh that process.

    loading.py [--model NAME_OR_FOLDER] [--dtypes float32,bfloat16] [--repeats 5]

The first process of each dtype has an empty cache, so it converts the model and compiles it. The later ones find both
in the cache. The model's files are on the disk before the clock starts. Memory is the peak of the resident set after
32 tokens, and so includes the weights that are mapped from their files.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

PROMPT, TOKENS = list(range(100, 132)), 32


def work(name, dtype, started):
    import resource

    import murni.torch

    imported = time.time()
    model = murni.torch.load(name, dtype=dtype)
    loaded = time.time()
    tokens = model.stream([PROMPT], TOKENS)
    next(tokens).tolist()
    first = time.time()
    list(tokens)
    figures = {
        "import": imported - started,
        "load": loaded - imported,
        "trace and run": first - loaded,
        "first token": first - started,
        "weights": sum(x.nbytes for x in murni.tree.leaves(model)) / 1e6,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6,
    }
    print(json.dumps([figures, "torch" in sys.modules]))


def measure(name, dtype, cache):
    command = [sys.executable, __file__, "--model", name, "--dtypes", dtype, "--started", str(time.time())]
    environment = os.environ | {"MURNI_CACHE_DIR": cache}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def report(title, runs):
    figures = {name: statistics.median(run[name] for run, _ in runs) for name in runs[0][0]}
    weights, peak = figures.pop("weights"), figures.pop("peak")
    times = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in figures.items())
    imports = "with" if any(has_torch for _, has_torch in runs) else "without"
    print(f"{title}: {times}; peak {peak:.0f} MB, the weights plus {peak - weights:.0f}; {imports} PyTorch", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtypes", default="float32,bfloat16")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.started:
        return work(options.model, options.dtypes, options.started)
    from murni.torch._pretrained import files

    for path in files.locate(files.Origin.of(options.model)).weights:
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
    for dtype in options.dtypes.split(","):
        with tempfile.TemporaryDirectory() as cache:
            report(f"{dtype}, first", [measure(options.model, dtype, cache)])
            report(f"{dtype}, later", [measure(options.model, dtype, cache) for _ in range(options.repeats)])


if __name__ == "__main__":
    main()
