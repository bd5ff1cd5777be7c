"""Upload a pruned model with its tokenizer, card and plots, in one commit."""

import argparse
from pathlib import Path

from ..hub import push


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="the pruned model")
    parser.add_argument("repo_id", help="such as you/granite-pruned")
    parser.add_argument("--private", action="store_true", default=None)
    parser.add_argument("--revision", metavar="BRANCH")
    parser.add_argument("--message", help="the commit's")


def run(args: argparse.Namespace) -> None:
    commit = push(args.folder, args.repo_id, private=args.private, revision=args.revision, commit_message=args.message)
    print(f"Pushed: {commit.commit_url}")
