"""The configs of a sweep: each method, and a random control, at each amount."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..config import PruningConfig
from ..config.amounts import AMOUNTS, size_in_bytes
from ..methods import RandomConfig
from ..support.errors import PruningError

Methods = Sequence[str | PruningConfig] | Mapping[str, PruningConfig]
#: What a sweep calls each list of amounts, and the field of a config that they go into.
AMOUNT_LISTS = dict(zip(("sparsities", "flops", "sizes", "speedups"), AMOUNTS, strict=True))
#: The settings that the random control takes from the first method: what is pruned, under which rules, and the shape
#: of the inputs that FLOPs and time are counted on.
_CONTROL_TARGETS = ("structure", "target_modules", "exclude_modules")
_CONTROL_RULES = ("group_size", "quantizer", "min_units", "scope", "layout", "keep_experts", "seed")
_CONTROL_INPUTS = ("calibration_length", "calibration_batch_size")


@dataclass(frozen=True)
class Amounts:
    """What a sweep varies."""

    #: One of `AMOUNT_LISTS`.
    name: str
    values: Sequence[float | str]

    @classmethod
    def among(cls, given: Mapping[str, object]) -> Self:
        """The one of `AMOUNT_LISTS` that is given."""
        names = [name for name in AMOUNT_LISTS if given.get(name) is not None]
        if len(names) != 1:
            extra = f", not both {names[0]} and {names[1]}" if names else ""
            raise PruningError(f"A sweep needs one list of {', '.join(AMOUNT_LISTS)}{extra}.")
        values = given[names[0]]
        if not (isinstance(values, list | tuple) and values):
            raise PruningError(f"A sweep's {names[0]} must be a list that is not empty, not {values!r:.80}.")
        if None in values:
            raise PruningError(f"A sweep's {names[0]} must each have a value, and one is None.")
        return cls(names[0], values)

    def setting(self, index: int = 0) -> dict[str, Any]:
        """The fields that give a config one of the values, in place of any amount of its own."""
        return {**dict.fromkeys(AMOUNTS), AMOUNT_LISTS[self.name]: self.values[index]}

    def configs(self, config: PruningConfig) -> list[PruningConfig]:
        """The config at each distinct value, from the least pruned to the most."""
        configs = [dataclasses.replace(config, **self.setting(index)) for index in range(len(self.values))]
        if len({isinstance(config.size, str) for config in configs}) > 1:
            raise PruningError(f'Give all sizes as shares, or all as bytes such as "300MB", not {self.values}.')
        by_severity = {severity(config.to_dict()): config for config in configs}
        return [by_severity[key] for key in sorted(by_severity)]


def severity(config: Mapping[str, object]) -> float:
    """Of two saved configs in one sweep, the one that asks for more pruning has the higher."""
    for name in AMOUNTS:
        value = size_in_bytes(given) if isinstance(given := config.get(name), str) else given
        if isinstance(value, int | float):
            return -value if name in ("flops", "size") else value
    return 0


def sweep_grid(methods: Methods, amounts: Amounts) -> list[tuple[str, PruningConfig]]:
    """Each config, with the name of its method."""
    if not methods or isinstance(methods, str):
        raise PruningError("A sweep needs a list of methods, with at least one.")
    if not isinstance(methods, Mapping):
        configs = [
            PruningConfig.from_dict({"method": method, **amounts.setting()}) if isinstance(method, str) else method
            for method in methods
        ]
        methods = {config.method: config for config in configs}
        if len(methods) < len(configs):
            raise PruningError("To sweep one method with several settings, pass a dict that names each config.")
    rows = {str(name): amounts.configs(config) for name, config in methods.items()}
    if not any(isinstance(config, RandomConfig) for config in methods.values()):
        shared = AMOUNTS + _CONTROL_TARGETS + _CONTROL_RULES + _CONTROL_INPUTS
        controls = [RandomConfig(**{key: getattr(c, key) for key in shared}) for c in next(iter(rows.values()))]
        rows["random control" if "random" in rows else "random"] = list(controls)
    return [(name, config) for name, row in rows.items() for config in row]
