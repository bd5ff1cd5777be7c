"""The entry point: parse the arguments, run a command, and turn refusals into one line."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

from safetensors import SafetensorError

from .. import __version__
from ..support.errors import PruningError
from . import eval, export, inspect, prune, push, run, sweep


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hf-prune", description="Prune Hugging Face models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (prune, run, eval, sweep, inspect, export, push):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    _import_extensions()
    try:
        args.run(args)
    except (PruningError, OSError, SafetensorError) as error:
        print(f"hf-prune: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _import_extensions() -> None:
    """Import the modules that installed packages declare, which register their methods and structures."""
    for kind in ("method", "structure"):
        for entry in importlib.metadata.entry_points(group=f"hf_prune.{kind}s"):
            try:
                entry.load()
            except Exception as error:  # another package's fault must not stop the built-in ones
                problem = f"cannot import {entry.value}, for the {kind} {entry.name}: {error!r}"
                print(f"hf-prune: warning: {problem}", file=sys.stderr)
