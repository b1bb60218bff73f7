"""Reading the command line."""

import argparse
import sys
from collections.abc import Sequence

import murni
from murni import compat
from murni.cli._running import run_module, run_script


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="murni", description=murni.__doc__)
    parser.add_argument("--version", action="version", version=f"murni {murni.__version__}")
    run = parser.add_subparsers(dest="command", required=True).add_parser(
        "run",
        usage="murni run [--jax] [--strict] (script.py | -m module) [argument ...]",
        help="run a Python program",
        description="Run a program as python would. Every word after its name goes to the program.",
        allow_abbrev=False,
    )
    run.add_argument("--jax", action="store_true", help="make `import jax` give Murni")
    run.add_argument("--strict", action="store_true", help="with --jax: raise IndexError for an index out of range")
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module's name")
    run.add_argument("program", help="a script, a directory or zip file with __main__.py, or a module")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Carry out a command line, and give the exit status."""
    words, parser = list(sys.argv[1:] if argv is None else argv), _parser()
    # argparse never sees the program's own arguments, as it would read options and drop a `--` among them.
    end = next((place + 1 for place in range(1, len(words)) if not words[place].startswith("-")), len(words))
    options = parser.parse_args(words[:end])
    if options.jax:
        try:
            compat.install(options.strict)
        except (RuntimeError, ValueError) as error:
            parser.exit(2, f"murni: {error}\n")
    return (run_module if options.is_module else run_script)(options.program, words[end:])
