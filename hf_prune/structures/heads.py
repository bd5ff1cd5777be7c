"""The structure "head": attention heads, found by the shapes of their layers and then checked by a probe."""

import dis
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor, nn

from ..runtime.sublayers import HEAD_COUNT, OF_KEYS, EmptyLinear, takes_bias
from ..support.formats import SUBLAYERS_FORMAT
from . import layers
from .attention import AttentionHeads
from .base import Candidate, Target
from .parts import Modules, is_library_code, is_spared, lineage
from .probing import failed_cuts
from .stock_config import ConfigChanges
from .structure import Structure, register_structure
from .units import UnitTarget

_ATTENTION = re.compile(r"Attention|Attn|MHA")
#: Attention that pools the last states is part of the model's head.
_POOLING = re.compile(r"Pool(ing|er)")
_OUTPUT = re.compile(r"(.*\.)?(o|o_proj|out\w*|c_proj|proj|projection|dense|wo|to_out|linear_out)", re.IGNORECASE)
_HEAD_WIDTH = re.compile(r"(\w+_)?head_(dim|size)|d_head|dim_per_head|dim_head|key_value_proj_dim")
#: Latent attention first projects to a small vector that all heads read.
_LATENT = re.compile(r".*_a_proj\w*")


@register_structure
class Heads(Structure):
    name = "head"
    scored_like = "unit"
    in_default_mix = True
    needs_probe = True
    format_version = SUBLAYERS_FORMAT
    config_keys = r".*heads?"  # narrower heads would give the same shapes, and another model

    def find(self, model: nn.Module) -> Sequence[Candidate]:
        return list(find_attention(model))

    def probe(self, model: nn.Module, targets: Sequence[Target], run: Callable[[], Tensor]) -> Mapping[Target, str]:
        """A fused projection that fails is tried again, as one that runs head by head."""
        failures = failed_cuts(model, [t for t in targets if isinstance(t, AttentionHeads) and t.size > 1], run)
        fused = [t for t in failures if isinstance(t, AttentionHeads) and len(t.producers) < 3]
        for target in fused:
            target.is_interleaved = True
        still_failing = failed_cuts(model, fused, run)
        return {target: reason for target, reason in failures.items() if target not in fused or target in still_failing}

    def config_changes(self, model: nn.Module, widths: Mapping[UnitTarget, int]) -> ConfigChanges | None:
        """No config says which heads of a shared bias each layer has kept."""
        if any(isinstance(target, AttentionHeads) and takes_bias(target.core) for target in widths):
            return None
        return super().config_changes(model, widths)


def find_attention(model: nn.Module) -> Iterator[Candidate]:
    """For each attention, the innermost module that holds all its projections, or else a refusal."""
    modules = dict(layers.walk(model))
    names = [name for name, module in modules.items() if _is_attention(module) and is_library_code(name, modules)]
    found: dict[str, Candidate] = {}
    for name in reversed(names):  # inner modules come first
        inner = [other for other in found if other.startswith(f"{name}.")]
        if all(found[other].refusal for other in inner):
            candidate = _read_heads(name, modules)
            if not (candidate.refusal and inner):
                found = {other: value for other, value in found.items() if other not in inner} | {name: candidate}
    for name in reversed(found):
        pools = any(_POOLING.search(type(modules[outer]).__name__) for outer in lineage(name))
        found[name].default = not pools and not is_spared(model, name, modules)
        if not any(isinstance(module, EmptyLinear) for module in modules[name].modules()):
            yield found[name]


def _is_attention(module: nn.Module) -> bool:
    """Helpers that only build masks or positions have such names too, but no weights."""
    return bool(_ATTENTION.search(type(module).__name__) and [*module.parameters(), *module.buffers()])


def _read_heads(name: str, modules: Modules) -> Candidate:
    inside = dict(layers.walk(modules[name], name))
    linear = [path for path, module in inside.items() if layers.is_linear(module) and not _LATENT.fullmatch(path)]
    outputs = [path for path in linear if _OUTPUT.fullmatch(path)] or linear
    if len(linear) < 2:
        return _refused(name, modules, "has no separate linear layers for its inputs and its output")
    producers = {path: inside[path] for path in linear if path != outputs[-1]}
    core_name, width = next(iter(producers)).rpartition(".")[0], layers.matrix(inside[outputs[-1]]).shape[1]
    if core_name != name and _replaces_child(modules[name], core_name.removeprefix(f"{name}.")):
        return _refused(name, modules, "can replace its attention with a new one while it runs")
    numbers = {key: value for key, value in vars(inside[core_name]).items() if type(value) is int and value > 0}
    count_names = [key for key in numbers if HEAD_COUNT.fullmatch(key) and "_per_" not in key]
    counts = [numbers[key] for key in count_names if not OF_KEYS.search(key)]
    head_widths = [value for key, value in numbers.items() if _HEAD_WIDTH.fullmatch(key)]
    heads = max(counts) if counts else width // numbers.get("v_head_dim", next(iter(head_widths), width + 1))
    if not heads or width % heads:
        return _refused(name, modules, "does not say how many heads it has")
    sizes = [layers.outputs(producer) for producer in producers.values()]
    if "num_key_value_groups" in numbers:
        shared_heads = heads // numbers["num_key_value_groups"]
    else:
        shared_heads = ((sizes[0] - width) // 2 if len(sizes) == 1 else min(*sizes, width)) * heads // width
    fits = 0 < shared_heads <= heads and heads % shared_heads == 0 and not any(size % shared_heads for size in sizes)
    if not fits or (len(sizes) < 3 and sum(sizes) < width + 2 * width * shared_heads // heads):
        return _refused(name, modules, f"has projections of {sizes} outputs, which are not those of {heads} heads")
    return AttentionHeads(
        name, producers, (outputs[-1], inside[outputs[-1]]), (core_name, inside[core_name]), heads, shared_heads
    )


def _replaces_child(module: nn.Module, child: str) -> bool:
    """Whether a method other than the constructor assigns it, as BigBird does for short inputs."""
    methods = [m for name, m in vars(type(module)).items() if inspect.isfunction(m) and name != "__init__"]
    return any(
        step.opname == "STORE_ATTR" and step.argval == child for m in methods for step in dis.get_instructions(m)
    )


def _refused(name: str, modules: Modules, reason: str) -> Candidate:
    return Candidate(name, [name], refusal=f"{type(modules[name]).__name__} {reason}")
