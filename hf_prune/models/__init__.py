"""Two small reference networks. Importing them registers them with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForImageClassification

from .lenet import LeNetConfig, LeNetForImageClassification
from .mlp import MLPConfig, MLPForImageClassification

for _model in (LeNetForImageClassification, MLPForImageClassification):
    AutoConfig.register(_model.config_class.model_type, _model.config_class)
    AutoModel.register(_model.config_class, _model)
    AutoModelForImageClassification.register(_model.config_class, _model)

__all__ = ["LeNetConfig", "LeNetForImageClassification", "MLPConfig", "MLPForImageClassification"]
