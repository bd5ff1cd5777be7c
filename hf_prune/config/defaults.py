"""Settings whose defaults follow from other settings, also after a field is set or `dataclasses.replace` is called."""

import abc
import contextlib
import dataclasses
from dataclasses import dataclass, field

from ..support.checks import Settings
from ..support.errors import PruningError


# A value that was filled in is an object of its own, and so can be told from an equal one that the user gives later.
class _FilledText(str): ...


class _FilledInteger(int): ...


class _FilledNumber(float): ...


_FILLED = {str: _FilledText, int: _FilledInteger, float: _FilledNumber}


class _MarksBuilt(abc.ABCMeta):
    def __call__(cls, *args: object, **settings: object) -> object:
        instance = super().__call__(*args, **settings)
        vars(instance)["_is_built"] = True
        return instance


@dataclass(kw_only=True)
class DerivedDefaults(Settings, metaclass=_MarksBuilt):
    #: The values that were filled in. It is a field, so that `dataclasses.replace` hands it on.
    _filled: dict[str, object] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, value in self._filled.items():
            if getattr(self, name) is value:
                setattr(self, name, None)
        self._filled = {}

    def fill_default(self, name: str, value: str | float) -> None:
        """Give a field that is None this value, until another field changes."""
        if getattr(self, name) is None:
            vars(self)[name] = self._filled[name] = _FILLED.get(type(value), type(value))(value)

    def is_default(self, name: str) -> bool:
        return name in self._filled

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if "_is_built" in vars(self):
            with contextlib.suppress(PruningError):  # a later change may mend it, and it is checked again before use
                vars(self).update(vars(dataclasses.replace(self)))

    def plain_fields(self) -> dict[str, object]:
        """The fields, checked again, as plain data."""
        plain = {filled: kind for kind, filled in _FILLED.items()}
        values = dataclasses.asdict(dataclasses.replace(self))
        del values["_filled"]
        return {name: plain[type(value)](value) if type(value) in plain else value for name, value in values.items()}
