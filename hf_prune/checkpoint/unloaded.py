"""What a config declares although the loaded model does not have it, and a save would therefore lack."""

import copy

from transformers import PreTrainedConfig, PreTrainedModel

from ..record.history import own_config

#: The families' names for the number of multi-token-prediction (MTP) layers, and for a section that describes them.
_MTP_COUNTS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "mtp_num_hidden_layers",
    "mtp_num_layers",
    "num_mtp_modules",
)
_MTP_OTHERS = ("mtp", "mtp_config", "use_mtp")
#: Keys that name classes in the Python files of the original repository.
CODE_KEYS = ("auto_map", "custom_pipelines")
_MTP_NOTE = (
    "The multi-token-prediction layers were dropped, and the config no longer declares them: transformers does not "
    "load them with the model. Only speculative decoding uses them."
)


def drop_unloaded(model: PreTrainedModel) -> list[str]:
    """Make the model's config declare only what a save will hold. Return the report's notes."""
    own_config(model)
    configs = _with_sub_configs(model.config)
    if not model.is_remote_code():  # otherwise transformers saves the code too
        for config in configs:
            for key in CODE_KEYS:
                vars(config).pop(key, None)
    declared = [(config, key) for config in configs for key in (*_MTP_COUNTS, *_MTP_OTHERS) if vars(config).get(key)]
    if not declared or any("mtp" in name or "nextn" in name for name, _ in model.named_parameters()):
        return []
    for config, key in declared:
        if key in _MTP_COUNTS:
            setattr(config, key, 0)  # the default may be 1
        else:
            delattr(config, key)
    if getattr(getattr(model, "generation_config", None), "use_mtp", None):
        model.generation_config = copy.copy(model.generation_config)  # so that an undo gets the old one back
        model.generation_config.use_mtp = None
    return [_MTP_NOTE]


def _with_sub_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    children = [value for value in vars(config).values() if isinstance(value, PreTrainedConfig)]
    return [config, *(part for child in children for part in _with_sub_configs(child))]
