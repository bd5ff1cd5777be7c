"""The base of every method's config, and the registry of methods."""

import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from ..layouts import default_layout, layout_for
from ..record.history import JsonObject
from ..structures.alignment import QUANTIZER_BLOCKS
from ..structures.base import STATISTICS, Target, TargetSums
from ..structures.structure import STRUCTURES, Structure
from ..support.checks import check_choice, check_fraction, check_integer, check_type
from ..support.errors import PruningError
from ..support.formats import FORMAT_VERSION, SUBLAYERS_FORMAT, read_versioned, write_versioned
from .amounts import AMOUNTS, check_amount
from .defaults import DerivedDefaults

CONFIG_NAME = "pruning_config.json"
#: The structure that stands for all of the default mix that the model allows.
ALL = "all"


@dataclass(kw_only=True)
class PruningConfig(DerivedDefaults):
    """What to remove, and how to store the rest. Each method subclasses this.

    Args:
        sparsity: Fraction of the targets to remove, in [0, 1). N:M implies it.
        flops: In place of that, the share of the whole model's FLOPs to keep, at the calibration data's lengths.
        size: Or the share of its bytes to keep, or how many, as in "300MB".
        speedup: Or how many times as fast it must run on this device, at the calibration batches' shapes.
        structure: "weight", an N:M pattern such as "2:4" (N kept), "unit", "head", "layer" or "expert". A list of
            "unit", "head" and "layer" shares one budget, and `sparsity` is then a share of their parameters.
            With `flops`, `size` or `speedup` the default is "all": those of the three that the model allows.
            "vocabulary" drops the tokens that text like the calibration's does not need, and needs no amount.
        group_size: Units go in groups of this many. Default: what quantisers accept, mostly 128; 64 in compact experts.
        quantizer: "gguf", "fp8", "torchao" or "bitsandbytes": keep every width a whole number of its blocks.
        min_units: Each expert or layer keeps at least this many units. Default: one group.
        scope: "global" ranking, or the same share of each "layer".
        layout: "compact", "portable" or "masked".
        keep_experts: With the portable layout, narrow the experts and remove none whole.
        budget: What `sparsity` is a share of: the "stored" units, or those "active" for a token in calibration.
        routing: "native", or "child" to let a token's next experts fill in for pruned groups of atoms.
        refit: Refit the weights that read the kept units, by least squares. Needs calibration data.
        target_modules: Names that modules end with, or one regular expression for the whole name.
        exclude_modules: The same, for modules to spare.
        seed: Same seed, same result.
        calibration_samples: How many chunks of text to draw. Default: 64, or more for Fisher on units.
        calibration_length: Tokens in each chunk.
        calibration_batch_size: Samples in each forward pass. Default: about 1,024 tokens, or 8 images or clips.
    """

    #: The structures that the method can score: any of "weight", "N:M", "unit" and "expert".
    structures: ClassVar[tuple[str, ...]] = ("weight", "N:M", "unit")
    #: The statistics that its scoring function reads: any of `STATISTICS`.
    statistics: ClassVar[tuple[str, ...]] = ()

    #: The structure that a `sparsity` is of, unless the user names one.
    default_structure: ClassVar[str] = "weight"

    sparsity: float | None = None
    flops: float | None = None
    size: float | str | None = None
    speedup: float | None = None
    structure: str | Sequence[str] | None = None
    group_size: int | None = None
    quantizer: str | None = None
    min_units: int | None = None
    scope: str | None = None
    layout: str | None = None
    keep_experts: bool = False
    budget: str = "stored"
    routing: str = "native"
    refit: bool = False
    target_modules: str | Sequence[str] | None = None
    exclude_modules: str | Sequence[str] | None = None
    seed: int = 0
    calibration_samples: int | None = None
    calibration_length: int = 512
    calibration_batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_amount()
        self._check_structure()
        if self.measure == "sparsity" and (self.sparsity is not None or self.needs_sparsity()):
            if self.sparsity is None:
                raise PruningError("Say how much to prune: give a fraction as sparsity, or flops, size or speedup.")
            self.sparsity = check_fraction("sparsity", self.sparsity)
        if self.pattern:
            self._check_pattern(*self.pattern)
        for name in ("group_size", "min_units", "calibration_batch_size", "calibration_samples"):
            if getattr(self, name) is not None:
                setattr(self, name, check_integer(name, getattr(self, name), 1))
        self.seed = check_integer("seed", self.seed, 0)
        self.calibration_length = check_integer("calibration_length", self.calibration_length, 2)
        self.fill_default("calibration_samples", self.default_samples())
        if not self.has_groups and ((self.group_size or 1) > 1 or self.min_units):
            raise PruningError(f'group_size and min_units need structure="unit", not {self.structure!r}.')
        if self.quantizer is not None:
            check_choice("quantizer", self.quantizer, QUANTIZER_BLOCKS)
            if not self.changes_shapes:
                raise PruningError(f"quantizer chooses widths, and structure={self.structure!r} changes none.")
        for field in dataclasses.fields(self):
            if field.type is bool:
                check_type(field.name, getattr(self, field.name), bool)
        self._check_layout()
        self.target_modules = _check_patterns("target_modules", self.target_modules)
        self.exclude_modules = _check_patterns("exclude_modules", self.exclude_modules)

    def _check_amount(self) -> None:
        given = [name for name in AMOUNTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise PruningError(f"Give one of {', '.join(AMOUNTS)}, not both {given[0]} and {given[1]}.")
        if self.measure != "sparsity":
            setattr(self, self.measure, check_amount(self.measure, getattr(self, self.measure)))

    def _allowed_structures(self) -> list[str]:
        return [*self.structures, *(name for name, s in STRUCTURES.items() if s.scored_like in self.structures)]

    def _check_structure(self) -> None:
        allowed = self._allowed_structures()
        can_mix = any(STRUCTURES[name].in_default_mix for name in STRUCTURES.keys() & allowed)
        self.fill_default("structure", ALL if can_mix and self.measure != "sparsity" else self.default_structure)
        names = [self.structure]
        if isinstance(self.structure, list | tuple) and self.structure:
            names = list(dict.fromkeys(map(str, self.structure)))
            self.structure = list(map(str, names)) if len(names) > 1 else names[0]
        for name in names:
            if name in STRUCTURES and STRUCTURES[name].trims_tokenizer and name not in allowed:
                raise PruningError(f"{type(self).__name__} cannot trim the vocabulary. Use the default method, Fisher.")
            choices = [*allowed, ALL] if can_mix and len(names) == 1 else allowed
            check_choice(f"{type(self).__name__}'s structure", "N:M" if self.pattern else name, choices)
            if name == "N:M" or (self.pattern and not 0 < self.pattern[0] < self.pattern[1]):
                raise PruningError(f'N:M keeps N of every M weights, with 0 < N < M, as in "2:4". Got {name!r}.')
        structures = self.chosen_structures()
        if len(structures) > 1 and any(s.removes_experts or not s.changes_shapes for s in structures):
            raise PruningError(f"Single weights and whole experts cannot share a budget, as in {self.structure}.")
        if self.measure != "sparsity" and not self.changes_shapes:
            raise PruningError(f"{self.measure} needs a structure that changes shapes, not {self.structure!r}.")
        if method_solves(type(self)) and self.changes_shapes:
            raise PruningError(f"{type(self).__name__} returns weights, so it cannot prune {self.structure!r}.")
        if self.trims_vocabulary and not self.has_other_structures:
            for name in ("flops", "speedup", "target_modules", "exclude_modules"):
                if getattr(self, name) is not None:
                    raise PruningError(f"The vocabulary takes size, sparsity or no amount. It takes no {name}.")

    def _check_pattern(self, kept: int, run: int) -> None:
        implied = 1 - kept / run
        if self.sparsity is not None and abs(self.sparsity - implied) > 5e-3:
            raise PruningError(f"{self.structure} removes {implied:.4g} of the weights, not {self.sparsity}.")
        self.sparsity = None if self.sparsity is None else implied
        self.fill_default("sparsity", implied)

    def _check_layout(self) -> None:
        is_for_gguf = self.quantizer == "gguf"
        self.fill_default("layout", "portable" if is_for_gguf else default_layout(self.changes_shapes))
        layout, structures = layout_for(self.layout, self.routing), self.chosen_structures()
        one_shape = layout.one_shape and self.changes_shapes
        if is_for_gguf and not one_shape:
            raise PruningError(f'GGUF gains nothing from the {layout.name} layout. It needs layout="portable".')
        if one_shape or self.pattern or any(structure.removes_experts for structure in structures):
            self.fill_default("scope", "layer")
        is_one_ranking = self.measure != "sparsity" or len(structures) > 1 or structures[0].even_refusal
        self.fill_default("scope", "global" if is_one_ranking else self.default_scope())
        check_choice("scope", self.scope, ("global", "layer"))
        if one_shape and self.scope == "global":
            raise PruningError(f'"{layout.name}" keeps one width, so it cannot rank globally. Leave scope unset.')
        if self.measure in ("size", "speedup") and not layout.removes_items:
            raise PruningError(f"The {layout.name} layout saves no bytes and no time, so it takes no {self.measure}.")
        for structure in self.chosen_structures():
            layout.check_structure(structure)
            if structure.even_refusal and self.scope == "layer":
                raise PruningError(f'{structure.even_refusal} They need scope="global", and not layout="portable".')
            if self.keep_experts and structure.removes_experts:
                raise PruningError(f"keep_experts contradicts structure={structure.name!r}.")
        check_choice("budget", self.budget, ("stored", "active"))
        if self.budget == "active" and (self.measure != "sparsity" or len(structures) > 1):
            raise PruningError('budget="active" is for a sparsity of units alone. flops counts the work per token too.')
        if self.budget == "active" and not (self.has_groups and layout.follows_routing and self.statistics):
            raise PruningError(
                'budget="active" needs compact units with the native routing, and a method that calibrates, '
                "to see how often each expert is used."
            )

    def chosen_structures(self) -> list[Structure]:
        if self.structure == ALL:
            mix = [s for name, s in STRUCTURES.items() if s.in_default_mix and name in self._allowed_structures()]
            return [structure for structure in mix if not (structure.even_refusal and self.scope == "layer")]
        names = [self.structure] if isinstance(self.structure, str) else self.structure or []
        return [STRUCTURES["weight" if self.pattern else name] for name in names]

    @property
    def measure(self) -> str:
        """Which of `AMOUNTS` says how much to prune."""
        return next((name for name in AMOUNTS if getattr(self, name) is not None), "sparsity")

    def statistics_for(self, target: Target) -> tuple[str, ...]:
        """The statistics to take of one target."""
        return self.wanted_statistics()

    def wanted_statistics(self) -> tuple[str, ...]:
        """The statistics to take for these settings."""
        return self.statistics

    def needs_sparsity(self) -> bool:
        """Whether `sparsity` must be given."""
        return not self.pattern and self.has_other_structures

    def prunes_whole_experts(self) -> bool:
        """Whether a layout of one shape may remove whole experts, as well as narrow them."""
        return True

    def default_scope(self) -> str:
        """The scope that suits the method."""
        return "global"

    def default_samples(self) -> int:
        """The number of calibration chunks that suits the method."""
        return 64

    def samples_for(self, model: nn.Module, targets: Sequence[Target]) -> int:
        """The same, once the model is known."""
        return self.default_samples()

    def suited_to(self, model: nn.Module, targets: Sequence[Target]) -> Self:
        """This config, with the defaults that depend on the model."""
        if not self.is_default("calibration_samples"):
            return self
        return dataclasses.replace(self, calibration_samples=self.samples_for(model, targets))

    @property
    def pattern(self) -> tuple[int, int] | None:
        """N and M, if the structure is N:M."""
        match = re.fullmatch(r"([0-9]+):([0-9]+)", str(self.structure))
        return (int(match[1]), int(match[2])) if match else None

    @property
    def changes_shapes(self) -> bool:
        """Whether units or experts go, rather than single weights."""
        return all(structure.changes_shapes for structure in self.chosen_structures())

    @property
    def trims_vocabulary(self) -> bool:
        return any(structure.trims_tokenizer for structure in self.chosen_structures())

    @property
    def has_other_structures(self) -> bool:
        """Whether it prunes more than the vocabulary."""
        return not all(structure.trims_tokenizer for structure in self.chosen_structures())

    def in_two_steps(self) -> tuple[Self | None, Self | None]:
        """The config for the vocabulary, and that for the other structures. In a list, the amount is the latter's."""
        if not (self.trims_vocabulary and self.has_other_structures):
            return (self, None) if self.trims_vocabulary else (None, self)
        first, *others = (s.name for s in sorted(self.chosen_structures(), key=lambda s: not s.trims_tokenizer))
        trimming = type(self)(structure=first, layout=str(self.layout), seed=self.seed)
        return trimming, dataclasses.replace(self, structure=others)

    @property
    def has_groups(self) -> bool:
        """Whether units go in groups."""
        return any(structure.has_groups for structure in self.chosen_structures())

    @property
    def method(self) -> str:
        """The name that the method is registered under."""
        return method_of(self).name

    def to_dict(self) -> JsonObject:
        unused = set(AMOUNTS) - {"sparsity", self.measure}  # a release that lacks them can then read the rest
        unused |= set() if self.quantizer else {"quantizer"}
        return {"method": self.method, **{k: v for k, v in self.plain_fields().items() if k not in unused}}

    @classmethod
    def from_dict(cls, values: JsonObject) -> Self:
        """Build the config of the method that `values["method"]` names."""
        settings = dict(values)
        name = settings.pop("method", None)
        check_choice("method", name, METHODS)
        config_class = METHODS[name].config_class
        if not issubclass(config_class, cls):
            raise PruningError(f"This is a {config_class.__name__}, not a {cls.__name__}.")
        return config_class(**{str(key): value for key, value in settings.items()})

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        has_sublayers = any(structure.format_version == SUBLAYERS_FORMAT for structure in self.chosen_structures())
        version = SUBLAYERS_FORMAT if has_sublayers or self.measure != "sparsity" else FORMAT_VERSION
        write_versioned({"format_version": version, **self.to_dict()}, directory, CONFIG_NAME)

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], **hub_options: object) -> Self:
        """Read a saved config from a folder or a Hub repository."""
        from transformers.utils import cached_file

        return cls.from_dict(read_versioned(cached_file(name_or_path, CONFIG_NAME, **hub_options)))


def _check_patterns(name: str, value: object) -> str | list[str] | None:
    if value is None:
        return None
    if isinstance(value, str):
        try:
            re.compile(value)
        except re.error as error:
            raise PruningError(f"{name}={value!r} is not a regular expression: {error}.") from error
        return value
    if not isinstance(value, list | tuple | set) or not all(isinstance(item, str) for item in value):
        raise PruningError(f"{name} must be a list of module names or one regular expression, not {value!r}.")
    return sorted(value)


#: `score(target, statistics, config)`: a tensor of `target.shape`. The lowest scores go first.
Score = Callable[[Any, TargetSums, Any], Tensor]


@dataclass(frozen=True)
class Method:
    name: str
    config_class: type[PruningConfig]
    score: Score
    #: The function returns pruned, updated weights in place of scores, and runs block by block.
    solves: bool = False


METHODS: dict[str, Method] = {}


def register_method(name: str, config_class: type[PruningConfig], *, solves: bool = False) -> Callable[[Score], Score]:
    """Add a method. Use it as a decorator on the scoring function; `docs/extending.md` has an example.

    With `solves=True` the function picks the zeros itself, and returns the new weights.
    """
    if not (isinstance(config_class, type) and issubclass(config_class, PruningConfig)):
        raise PruningError(f"A method's config must be a subclass of PruningConfig, not {config_class!r}.")
    has_fields = any("ClassVar" not in str(kind) for kind in inspect.get_annotations(config_class).values())
    if has_fields and "__dataclass_fields__" not in vars(config_class):
        raise PruningError(f"{config_class.__name__} needs @dataclass(kw_only=True), or its fields would be ignored.")
    if solves and not config_class.statistics:
        raise PruningError(f"With solves=True, {config_class.__name__} needs statistics: it runs as they are taken.")
    for statistic in config_class.statistics:
        check_choice(f"Each of {config_class.__name__}.statistics", statistic, STATISTICS)

    def register(score: Score) -> Score:
        for method in METHODS.values():
            # A notebook's cell that runs again defines the same class anew.
            is_again = method.name == name and repr(method.config_class) == repr(config_class)
            if (method.name == name or method.config_class is config_class) and not is_again:
                raise PruningError(f"{method.name!r} is already registered, with {method.config_class.__name__}.")
        METHODS[name] = Method(name, config_class, score, solves)
        return score

    return register


def method_solves(config_class: type[PruningConfig]) -> bool:
    return any(method.solves and issubclass(config_class, method.config_class) for method in METHODS.values())


def method_of(config: PruningConfig) -> Method:
    """Return the registered method of a config's class, or of its nearest registered base."""
    by_class: dict[type, Method] = {method.config_class: method for method in METHODS.values()}
    for base in type(config).__mro__:
        if base in by_class:
            return by_class[base]
    raise PruningError(
        f"Expected the config of a registered method, such as FisherConfig, not a {type(config).__name__}."
    )
