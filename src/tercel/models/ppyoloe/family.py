"""The registry entry of PP-YOLOE and PP-YOLOE+."""

from dataclasses import replace

from tercel.config import ResizeConfig
from tercel.models.backbones.presets import BACKBONE_PRESETS
from tercel.models.family import Importer, ModelFamily, Preset, PretrainedWeights, Recipe, import_on_call
from tercel.models.ppyoloe.config import CSP_BACKBONE, PPYOLOEConfig

_DEPTH_AND_WIDTH = {"s": (0.33, 0.5), "m": (0.67, 0.75), "l": (1.0, 1.0), "x": (1.33, 1.25)}


def _build_presets() -> dict[str, Preset]:
    recipe = Recipe(adamw_lr=3e-3, sgd_lr=0.0025, backbone_lr_factor=0.15, epochs=30, cpu_batch_size=4)
    timm_sizes = {
        "tiny": (0.33, 0.125, 160),
        "mobilenet": (0.33, 0.375, 416),
        "r18": (*_DEPTH_AND_WIDTH["s"], 416),
        "r50": (*_DEPTH_AND_WIDTH["m"], 640),
        "r101": (*_DEPTH_AND_WIDTH["l"], 640),
    }
    csp_config = PPYOLOEConfig(backbone=CSP_BACKBONE, backbone_norm="batch", frozen_stages=0)
    presets = {}
    for size_name, (depth, width, image_size) in timm_sizes.items():
        config = PPYOLOEConfig(depth=depth, width=width, **BACKBONE_PRESETS[size_name])
        resize_config = ResizeConfig(mode="stretch", size=image_size, scales=(0.75, 1.15))
        presets[f"ppyoloe-{size_name}"] = Preset(config, resize_config, recipe)
    for prefix, is_plus in (("ppyoloe", False), ("ppyoloeplus", True)):
        for size_name, (depth, width) in _DEPTH_AND_WIDTH.items():
            config = replace(csp_config, depth=depth, width=width, plus=is_plus)
            resize_config = ResizeConfig(mode="stretch", size=640, scales=(0.5, 1.2))
            size_recipe = replace(recipe, epochs=80, gigabytes_per_megapixel=3.5 * width)
            presets[f"{prefix}-{size_name}"] = Preset(config, resize_config, size_recipe)
    return presets


def _make_paddle_weights(model_name: str) -> PretrainedWeights:
    terms = "PaddleDetection is under Apache-2.0; the data that they were trained on has terms of its own"
    return PretrainedWeights(f"https://paddledet.bj.bcebos.com/models/{model_name}_coco.pdparams", terms)


PPYOLOE_FAMILY = ModelFamily(
    config_type=PPYOLOEConfig,
    build_network=import_on_call("tercel.models.ppyoloe.model:PPYOLOE"),
    presets=_build_presets(),
    pretrained_weights={
        "ppyoloe-s": _make_paddle_weights("ppyoloe_crn_s_400e"),
        **{f"ppyoloe-{size}": _make_paddle_weights(f"ppyoloe_crn_{size}_300e") for size in "mlx"},
        **{f"ppyoloeplus-{size}": _make_paddle_weights(f"ppyoloe_plus_crn_{size}_80e") for size in "smlx"},
    },
    importers=[
        Importer(
            source="PaddleDetection",
            signature_key="yolo_head.pred_cls.0.weight",
            description="PP-YOLOE and PP-YOLOE+ in the sizes s, m, l and x",
            convert=import_on_call("tercel.models.ppyoloe.convert:import_paddle_weights"),
        )
    ],
)
