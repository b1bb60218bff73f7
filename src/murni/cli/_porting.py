"""`murni port`."""

import argparse
import importlib
import importlib.util
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Write a PyTorch model as Murni source and weights, and check them against PyTorch."
    parser.add_argument(
        "spec",
        metavar="SPEC",
        help="a Hugging Face name, or file.py:factory, where factory() gives (module, args[, kwargs])",
    )
    parser.add_argument("--out", metavar="DIR", required=True, type=Path, help="for model.py and weights.safetensors")
    parser.add_argument("--force", action="store_true", help="replace those files if they exist")


def run(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        print("murni port needs PyTorch. Install Murni with its `torch` extra.", file=sys.stderr)
        return 1
    # These import PyTorch, which takes seconds that no other command should pay.
    errors, porting, sources = (importlib.import_module(f"murni.torch._{x}") for x in ("errors", "porting", "sources"))
    try:
        porting.require_free(options.out, options.force)
        module, args, kwargs, fills, left_out = sources.find(options.spec)
        report = porting.port(module, args, kwargs, out=options.out, overwrite=options.force, fills=fills)
    except (errors.ConversionError, OSError) as error:
        print(f"murni port: {error}", file=sys.stderr)
        return 1
    print(f"Wrote {options.out / 'model.py'} and {options.out / 'weights.safetensors'}, which run without PyTorch.")
    print(report)
    if left_out:
        print(f"The port leaves out {left_out}.")
    return 0
