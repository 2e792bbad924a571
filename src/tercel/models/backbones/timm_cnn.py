"""Any convolutional timm model as a four-stage backbone."""

import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tercel.errors import ConfigError, ResourceError, make_unknown_choice_error
from tercel.models.backbones.autograd_graph import find_input_parameters, trace_conv_norm_pairs
from tercel.models.backbones.base import Backbone, FeatureInfo
from tercel.models.config import ModelConfig
from tercel.models.passes.batch_norm import find_batch_norms, freeze_and_fold_batch_norm, rescale_conv_weights
from tercel.models.passes.residual_blocks import replace_residual_blocks

_PROBE_SIZE = 64
_RESIDUAL_BRANCH_SCALE = 0.2


class TimmCNNBackbone(Backbone):
    """A timm CNN that returns feature maps at strides 4, 8, 16 and 32, limited to `output_stride` by dilation."""

    def __init__(self, config: ModelConfig, pretrained: bool, output_stride: int = 32) -> None:
        super().__init__()
        self.body = _create_timm_model(config, pretrained, output_stride)
        self.mean = tuple(self.body.pretrained_cfg.get("mean", self.mean))
        self.std = tuple(self.body.pretrained_cfg.get("std", self.std))
        strides = [min(4 << stage, output_stride) for stage in range(4)]
        self.feature_info = list(map(FeatureInfo, self.body.feature_info.channels(), strides))
        try:
            features, self.conv_norm_pairs = trace_conv_norm_pairs(self, torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))
        except (AssertionError, RuntimeError) as error:
            raise _make_backbone_error(config.backbone, f"it requires a fixed input size ({error})") from None
        expected_shapes = [(channels, _PROBE_SIZE // stride) for channels, stride in self.feature_info]
        if [tuple(feature.shape[1:3]) for feature in features] != expected_shapes:
            raise _make_backbone_error(config.backbone, f"its last four stages are not at strides {strides}")
        trainable_parameters = find_input_parameters(features) - find_input_parameters(features[: config.frozen_stages])
        for parameter in self.parameters():
            parameter.requires_grad_(parameter in trainable_parameters)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.body(images)


def build_timm_cnn_backbone(config: ModelConfig, pretrained: bool, output_stride: int = 32) -> TimmCNNBackbone:
    """Create the backbone that `config` names, and apply the passes that prepare it for training."""
    backbone = TimmCNNBackbone(config, pretrained, output_stride)
    for norm in find_batch_norms(backbone).values():
        norm.eps = norm.eps if config.norm_eps is None else config.norm_eps
    if pretrained:
        rescale_conv_weights(backbone)
    if config.backbone_norm == "frozen":
        if not pretrained:
            _calibrate_batch_norm(backbone)
        freeze_and_fold_batch_norm(backbone)
    replace_residual_blocks(backbone)
    return backbone


def _create_timm_model(config: ModelConfig, pretrained: bool, output_stride: int) -> Any:
    import timm

    model_name = config.backbone
    if not timm.is_model(model_name):
        raise make_unknown_choice_error("backbone", model_name, timm.list_models(), "Specify a model name from timm.")
    if pretrained and not timm.is_model_pretrained(model_name):
        message = f"timm has no ImageNet weights for {model_name}. Pass --weights none, or choose another backbone."
        raise ConfigError(message, parameter="backbone", value=model_name)
    arguments = config.backbone_args | ({} if output_stride == 32 else {"output_stride": output_stride})
    # The classifier is omitted intentionally, so suppress timm's warning about its unused weights.
    logging.getLogger("timm.models._builder").addFilter(_is_relevant_record)
    try:
        return timm.create_model(model_name, pretrained, features_only=True, out_indices=(-4, -3, -2, -1), **arguments)
    except Exception as error:  # timm and the hub client raise many exception types
        if not pretrained:
            raise _make_backbone_error(model_name, repr(error)) from None
        _create_timm_model(config, False, output_stride)  # raises if the error is unrelated to the download
        message = f"Failed to download the ImageNet weights of {model_name} from huggingface.co"
        remedy = "Run once with network access to cache them, or pass --weights none."
        reason = str(error).splitlines()[0]
        raise ResourceError(f"{message} ({reason}). {remedy}", parameter="backbone", value=model_name) from None
    finally:
        logging.getLogger("timm.models._builder").removeFilter(_is_relevant_record)


def _is_relevant_record(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("Unexpected keys")


def _make_backbone_error(model_name: str, reason: str) -> ConfigError:
    message = f"The backbone {model_name} is not supported by this model: {reason}. Choose a convolutional network."
    return ConfigError(message, parameter="backbone", value=model_name)


@torch.no_grad()
def _calibrate_batch_norm(backbone: Backbone) -> None:
    """Set the running statistics from multi-scale noise, so that frozen norms keep random features in range.

    timm initializes each residual branch's last scale to zero, which a frozen norm would never update.
    """
    for norm in find_batch_norms(backbone).values():
        norm.momentum = 1.0
        norm.weight.masked_fill_(norm.weight == 0, _RESIDUAL_BRANCH_SCALE)
    noise = (F.interpolate(torch.randn(4, 3, size, size), _PROBE_SIZE, mode="bilinear") for size in (1, 4, 16, 64))
    backbone(sum(noise) * 0.7)
