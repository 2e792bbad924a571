"""The registry entry of Faster R-CNN and Mask R-CNN."""

from dataclasses import replace
from typing import Any

from tercel.config import ResizeConfig
from tercel.models.backbones.presets import BACKBONE_PRESETS
from tercel.models.family import Importer, ModelFamily, Preset, Recipe, import_on_call, make_torchvision_weights
from tercel.models.rcnn.config import TORCHVISION_OVERRIDES, RCNNConfig


def _build_presets() -> dict[str, Preset]:
    # On a small backbone, heads of the standard width would be 90% of the computation.
    light_overrides = {"fpn_width": 128, "box_width": 512, "mask_width": 128, "roi_samples": 256, "mask_samples": 32}
    light_overrides |= {"train_level_proposals": 1000, "train_proposals": 1000, "test_proposals": 500}
    tiny_overrides = {"fpn_width": 48, "box_width": 192, "mask_width": 32, "mask_convs": 2, "anchor_scale": 6.0}
    tiny_overrides |= {"roi_samples": 64, "mask_samples": 12, "train_level_proposals": 200, "train_proposals": 200}
    v2_overrides = {"head_norm": "frozen", "rpn_convs": 2, "box_convs": 4, "box_layers": 1}
    recipe = Recipe(adamw_lr=1.4e-3, sgd_lr=0.02, backbone_lr_factor=0.3)
    size_settings: dict[str, tuple[dict[str, Any], int, Recipe]] = {
        "tiny": (tiny_overrides | {"test_proposals": 100}, 128, replace(recipe, adamw_lr=6e-3, cpu_batch_size=4)),
        "mobilenet": (light_overrides, 512, recipe),
        "r18": (light_overrides, 512, recipe),
        "r50": ({}, 800, replace(recipe, adamw_lr=1e-3)),
        "r50v2": (v2_overrides, 800, replace(recipe, adamw_lr=7e-4, gigabytes_per_megapixel=2.5)),
        "r101": ({}, 800, replace(recipe, adamw_lr=1e-3, gigabytes_per_megapixel=2.5)),
    }
    presets = {}
    for prefix, has_masks in (("fasterrcnn", False), ("maskrcnn", True)):
        for size_name, (head_overrides, image_size, size_recipe) in size_settings.items():
            config = RCNNConfig(masks=has_masks, **BACKBONE_PRESETS[size_name.removesuffix("v2")], **head_overrides)
            presets[f"{prefix}-{size_name}"] = Preset(config, ResizeConfig(mode="fit", size=image_size), size_recipe)
    return presets


RCNN_FAMILY = ModelFamily(
    config_type=RCNNConfig,
    build_network=import_on_call("tercel.models.rcnn.model:RCNN"),
    presets=_build_presets(),
    pretrained_weights={
        "fasterrcnn-r50": make_torchvision_weights("fasterrcnn_resnet50_fpn", "258fb6c6", TORCHVISION_OVERRIDES),
        "fasterrcnn-r50v2": make_torchvision_weights("fasterrcnn_resnet50_fpn_v2", "dd69338a", TORCHVISION_OVERRIDES),
        "maskrcnn-r50": make_torchvision_weights("maskrcnn_resnet50_fpn", "bf2d0c1e", TORCHVISION_OVERRIDES),
        "maskrcnn-r50v2": make_torchvision_weights("maskrcnn_resnet50_fpn_v2", "73cbd019", TORCHVISION_OVERRIDES),
    },
    importers=[
        Importer(
            source="torchvision",
            signature_key="roi_heads.box_predictor.cls_score.weight",
            description="Faster R-CNN and Mask R-CNN on a plain ResNet",
            convert=import_on_call("tercel.models.rcnn.convert:import_torchvision_weights"),
        )
    ],
)
