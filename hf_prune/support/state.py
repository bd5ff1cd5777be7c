"""What hf_prune keeps on a module or on a tensor's storage: typed fields, all under one attribute.

A module's deep copies and pickles get their own. A copy of a storage gets none.
"""

from typing import Generic, TypeVar

ATTRIBUTE = "_hf_prune"
Value = TypeVar("Value")


class Field(Generic[Value]):
    """Declare one beside the code that owns it, as in `RUNS_ON = Field[torch.device]("runs_on")`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def get(self, owner: object) -> Value | None:
        return vars(owner).get(ATTRIBUTE, {}).get(self.name)

    def set(self, owner: object, value: Value | None) -> None:
        vars(owner)[ATTRIBUTE] = {**vars(owner).get(ATTRIBUTE, {}), self.name: value}
