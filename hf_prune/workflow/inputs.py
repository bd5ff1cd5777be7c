"""The files and folders that a command reads, which its output must not replace."""

import os
from collections.abc import Iterator, Mapping

from ..data.sources import TextSource
from ..evaluation import Evaluation, Task
from .one_shot import Healing


def paths_in(*values: object) -> Iterator[str]:
    """The paths that exist among these names, and in these descriptions of data, nested in any way."""
    for value in values:
        if isinstance(value, str | os.PathLike):
            if os.path.exists(os.path.expanduser(value)):
                yield os.fspath(value)
        elif isinstance(value, Evaluation):
            yield from paths_in(value.texts, value.tasks, value.labelled, value.unlabelled, value.local_data)
        elif isinstance(value, Task | TextSource | Healing):
            yield from paths_in(value.data)
        elif isinstance(value, Mapping):
            yield from paths_in(*value.values())
        elif isinstance(value, list | tuple):
            yield from paths_in(*value)
