"""The registry entry of DeepLabV3 and DeepLabV3+."""

from dataclasses import replace
from typing import Any

from tercel.config import ResizeConfig
from tercel.models.backbones.presets import BACKBONE_PRESETS
from tercel.models.deeplab.config import DeepLabConfig
from tercel.models.family import Importer, ModelFamily, Preset, Recipe, import_on_call, make_torchvision_weights
from tercel.models.spec import ModelSpec


def _build_presets() -> dict[str, Preset]:
    recipe = Recipe(
        adamw_lr=3e-3,
        sgd_lr=0.04,
        backbone_lr_factor=0.2,
        sgd_backbone_lr_factor=0.1,
        schedule="poly",
        gigabytes_per_class=0.012,
        epochs=20,
        cpu_batch_size=4,
    )
    mobile_overrides = {"output_stride": 16, "width": 128, "dropout": 0.1}
    large_recipe = replace(recipe, adamw_lr=1.5e-3, gigabytes_per_megapixel=9)
    size_settings: dict[str, tuple[dict[str, Any], int, Recipe]] = {
        "tiny": ({"width": 32, "dropout": 0.1, "rates": (1, 2, 3)}, 128, replace(recipe, adamw_lr=1e-2)),
        "mobilenet": (mobile_overrides, 384, recipe),
        "r18": (mobile_overrides, 384, recipe),
        "r50": ({}, 480, large_recipe),
        "r101": ({}, 480, large_recipe),
    }
    variants: dict[str, dict[str, Any]] = {"deeplabv3": {}, "deeplabv3plus": {"decoder": True, "output_stride": 16}}
    presets = {}
    for prefix, variant_overrides in variants.items():
        for size_name, (head_overrides, crop_size, size_recipe) in size_settings.items():
            config = DeepLabConfig(**BACKBONE_PRESETS[size_name] | head_overrides | variant_overrides)
            resize_config = ResizeConfig(mode="crop", size=crop_size, scales=(0.6, 1.75))
            presets[f"{prefix}-{size_name}"] = Preset(config, resize_config, size_recipe)
    return presets


def _build_network(spec: ModelSpec, pretrained: bool) -> Any:
    assert isinstance(spec.architecture, DeepLabConfig)
    class_path = "torchvision_grid:TorchvisionGridDeepLab" if spec.architecture.torchvision_grid else "model:DeepLab"
    return import_on_call(f"tercel.models.deeplab.{class_path}")(spec, pretrained)


DEEPLAB_FAMILY = ModelFamily(
    config_type=DeepLabConfig,
    build_network=_build_network,
    presets=_build_presets(),
    pretrained_weights={
        "deeplabv3-r50": make_torchvision_weights("deeplabv3_resnet50", "cd0a2569", {}),
        "deeplabv3-r101": make_torchvision_weights("deeplabv3_resnet101", "586e9e4e", {}),
    },
    importers=[
        Importer(
            source="torchvision",
            signature_key="classifier.0.project.0.weight",
            description="DeepLabV3 on a plain ResNet",
            convert=import_on_call("tercel.models.deeplab.convert:import_torchvision_weights"),
        )
    ],
)
