"""DeepLabV3 (arXiv 1706.05587), and DeepLabV3+ (arXiv 1802.02611) if the config enables the decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tercel.errors import DataError
from tercel.models.backbones.timm_cnn import build_timm_cnn_backbone
from tercel.models.base import ClassifierLayout, Network, make_valid_mask
from tercel.models.deeplab.aspp import ASPP
from tercel.models.deeplab.config import DeepLabConfig
from tercel.models.deeplab.loss import upsampled_cross_entropy
from tercel.models.layers import ConvNormAct
from tercel.models.outputs import ModelOutput
from tercel.models.spec import ModelSpec
from tercel.structures import Batch, Losses

LOW_LEVEL_CHANNELS = 48


class DeepLab(Network):
    def __init__(self, spec: ModelSpec, pretrained: bool) -> None:
        config = spec.architecture
        assert isinstance(config, DeepLabConfig)
        super().__init__(spec, build_timm_cnn_backbone(config, pretrained, config.output_stride))
        self.config, channels, width, num_classes = config, self.backbone.channels, config.width, len(spec.classes)
        rates = [rate * 16 // config.output_stride for rate in config.rates]
        self.aspp = ASPP(channels[3], width, rates, config.dropout)
        self.detail = ConvNormAct(channels[0], LOW_LEVEL_CHANNELS) if config.decoder else None
        decoder_convs = [ConvNormAct(width + LOW_LEVEL_CHANNELS, width, 3)] if config.decoder else []
        self.refine = nn.Sequential(*decoder_convs, ConvNormAct(width, width, 3))
        self.logits = nn.Conv2d(width, num_classes, 1)
        self.aux = None
        if config.aux_weight:
            aux_width = channels[2] // 4
            aux_conv = ConvNormAct(channels[2], aux_width, 3)
            self.aux = nn.Sequential(aux_conv, nn.Dropout(0.1), nn.Conv2d(aux_width, num_classes, 1))

    def get_classifier_layout(self) -> dict[str, ClassifierLayout]:
        return dict.fromkeys(["logits", "aux.2"] if self.aux else ["logits"], ClassifierLayout())

    def _compute_logits(self, features: list[Tensor], batch: Batch) -> Tensor:
        stride = self.config.output_stride
        y_mask, x_mask = (make_valid_mask(features[3].shape[2 + dim], batch.sizes[:, dim], stride) for dim in (0, 1))
        x = self.aspp(features[3], y_mask[:, :, None] & x_mask[:, None])
        if self.detail:
            x = torch.cat([F.interpolate(x, features[0].shape[2:], mode="bilinear"), self.detail(features[0])], 1)
        return self.logits(self.refine(x))

    def compute_losses(self, batch: Batch) -> Losses:
        if batch.label_map is None:
            raise DataError("`label_map` is None, but DeepLab requires (image, label_map).", parameter="label_map")
        features = self.extract_features(batch)
        loss, accuracy = upsampled_cross_entropy(self._compute_logits(features, batch), batch.label_map)
        losses = {"pixel": loss}
        if self.aux:
            losses["aux"] = self.config.aux_weight * upsampled_cross_entropy(self.aux(features[2]), batch.label_map)[0]
        return Losses(losses, {"pixel_accuracy": accuracy}, dict.fromkeys(losses, (batch.label_map >= 0).sum()))

    @torch.no_grad()
    def predict(self, batch: Batch, threshold: float | None = None, limit: int = 100) -> ModelOutput:
        logits = self._compute_logits(self.extract_features(batch), batch).float()
        return ModelOutput(semantic_logits=F.interpolate(logits, batch.images.shape[2:], mode="bilinear"))
