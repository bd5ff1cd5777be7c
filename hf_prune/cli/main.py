"""The entry point: parse the arguments, run a command, and turn refusals into one line."""

import argparse
import sys
from collections.abc import Sequence

from ..errors import PruningError
from . import eval, inspect, prune, push, run, sweep


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hf-prune", description="Prune Hugging Face models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (prune, run, eval, sweep, inspect, push):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (PruningError, OSError) as error:
        print(f"hf-prune: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
