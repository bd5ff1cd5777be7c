"""What the modules beside a layer of experts say about its routing."""

import re

from torch import nn
from transformers import PreTrainedModel

_TOP_K_KEYS = ("top_k", "num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk", "moe_k")


def block_name(experts_name: str) -> str:
    return experts_name.rpartition(".")[0]


class Routing:
    """The routing of the layer of experts at `name`."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self.model = model
        self.modules = list(model.get_submodule(block_name(name)).modules())

    def _setting(self, *keys: str) -> int | None:
        values = (vars(module).get(key) for key in keys for module in self.modules)
        return next((value for value in values if type(value) is int), None)

    @property
    def top_k(self) -> int | None:
        """How many experts a token takes, if the model says."""
        for module in self.modules:
            if child_routing := getattr(module, "child_routing", None):
                return child_routing.top_k
            if named := re.search(r"Top(\d)Router", type(module).__name__):
                return int(named[1])
        config = self.model.config.get_text_config() if isinstance(self.model, PreTrainedModel) else None
        configured = (getattr(config, key, None) for key in _TOP_K_KEYS[1:])
        return self._setting(*_TOP_K_KEYS) or next((value for value in configured if type(value) is int), None)

    @property
    def groups(self) -> int:
        """The number of equal runs of experts that the router chooses among first."""
        if any(getattr(module, "topk_method", None) == "greedy" for module in self.modules):
            return 1
        return self._setting("num_group", "n_group") or 1

    @property
    def fewest_experts(self) -> int:
        """The chosen groups must hold top k experts, and a group is scored by its best two."""
        chosen_groups = self._setting("topk_group")
        if chosen_groups is None:
            return self.top_k or 1
        return self.groups * max(2, -(-(self.top_k or 1) // min(chosen_groups, self.groups)))

    @property
    def atoms_per_token(self) -> int | None:
        """How many atoms a token uses, if that does not depend on the widths of its experts."""
        routings = (getattr(module, "child_routing", None) for module in self.modules)
        return next((routing.top_k * routing.full_width for routing in routings if routing), None)
