"""Conversion of torchvision's Faster R-CNN and Mask R-CNN on ResNets."""

from collections.abc import Sequence
from typing import Any

import torch

from tercel.models.importers.coco import COCO_CLASSES, COCO_IDS
from tercel.models.importers.common import ImportedWeights, StateDict, count_keys, rename_keys
from tercel.models.importers.resnet import match_resnet_preset
from tercel.models.rcnn.config import TORCHVISION_OVERRIDES

_EPS = 1e-5
_KEY_RULES = {
    # The published v1 files use torchvision's keys from 2019.
    r"(_blocks\.\d)\.(weight|bias)": r"\1.0.\2",
    r"rpn\.head\.conv\.(weight|bias)": r"rpn.head.conv.0.0.\1",
    r"mask_head\.mask_fcn(\d)": lambda match: f"mask_head.{int(match[1]) - 1}.0",
    r"backbone\.fpn\.inner_blocks": "fpn.lateral",
    r"backbone\.fpn\.layer_blocks": "fpn.output",
    r"rpn\.head\.conv": "rpn.convs",
    r"roi_heads\.box_head\.fc(\d)": lambda match: f"box_head.layers.{int(match[1]) - 6}",
    r"roi_heads\.box_head\.\d\.(weight|bias)": r"box_head.layers.0.\1",
    r"roi_heads\.(box|mask)_head": r"\1_head.convs",
    r"roi_heads\.box_predictor\.cls_score": "box_head.logits",
    r"roi_heads\.box_predictor\.bbox_pred": "box_head.deltas",
    r"roi_heads\.mask_predictor\.conv5_mask": "mask_head.upsample",
    r"roi_heads\.mask_predictor\.mask_fcn_logits": "mask_head.logits",
    r"(lateral|output|convs)(\.\d)\.0\.": r"\1\2.conv.",
    r"(lateral|output|convs)(\.\d)\.1\.": r"\1\2.norm.",
}


def import_torchvision_weights(source_state: StateDict, is_published: bool) -> ImportedWeights:
    logit_count = len(source_state["roi_heads.box_predictor.cls_score.bias"])
    # COCO's unused category ids contribute to the softmax, so they are removed only from the published weights.
    has_coco_ids = is_published and logit_count == len(COCO_IDS) + 1
    category_ids = list(COCO_CLASSES if has_coco_ids else range(1, logit_count))
    state = convert_state_dict(source_state, category_ids)
    config_overrides = _infer_config(state) | TORCHVISION_OVERRIDES | {"torchvision_grid": True}
    is_v2 = config_overrides["head_norm"] == "frozen"
    if is_published and not is_v2:
        _compensate_zero_eps(state)
    prefix = "maskrcnn" if "mask_width" in config_overrides else "fasterrcnn"
    preset_name, backbone_config = match_resnet_preset(prefix, state, "v2" * is_v2)
    default_ids = category_ids if is_published else COCO_IDS
    default_classes = {category_id: COCO_CLASSES.get(category_id, str(category_id)) for category_id in default_ids}
    return ImportedWeights(
        preset_name=preset_name,
        config_overrides=config_overrides | backbone_config,
        state=state,
        category_ids=category_ids,
        default_classes=default_classes,
    )


def convert_state_dict(source_state: StateDict, category_ids: Sequence[int]) -> StateDict:
    """Convert an R-CNN's weights or gradients, keeping only the classes in `category_ids`."""
    state, kept_ids = rename_keys(source_state, _KEY_RULES), list(category_ids)
    for suffix in ("weight", "bias"):
        logits, deltas = (state.pop(f"rpn.head.{layer}.{suffix}") for layer in ("cls_logits", "bbox_pred"))
        state[f"rpn.output.{suffix}"] = torch.cat([logits[:, None], deltas.unflatten(0, (-1, 4))], 1).flatten(0, 1)
        state[f"box_head.logits.{suffix}"] = state[f"box_head.logits.{suffix}"][[0, *kept_ids]]
        class_deltas = state[f"box_head.deltas.{suffix}"].unflatten(0, (-1, 4))
        state[f"box_head.deltas.{suffix}"] = class_deltas[kept_ids].flatten(0, 1)
    state["rpn.output.weight"] = state["rpn.output.weight"].flatten(1)
    width = state["rpn.output.weight"].shape[1]
    state["box_head.layers.0.weight"] = state["box_head.layers.0.weight"].unflatten(1, (width, -1)).mT.flatten(1)
    if "mask_head.logits.bias" in state:
        state["mask_head.upsample.weight"] = state["mask_head.upsample.weight"].permute(2, 3, 1, 0).flatten(0, 2)
        state["mask_head.logits.weight"] = state["mask_head.logits.weight"][kept_ids].flatten(1)
        state["mask_head.logits.bias"] = state["mask_head.logits.bias"][kept_ids]
    return state


def _infer_config(state: StateDict) -> dict[str, Any]:
    width, (box_width, in_features) = state["rpn.output.weight"].shape[1], state["box_head.layers.0.weight"].shape
    config_overrides = {
        "fpn_width": width,
        "head_norm": "frozen" if "fpn.output.0.norm.weight" in state else "none",
        "rpn_convs": count_keys(state, r"rpn\.convs\.\d\.conv\.weight"),
        "test_proposals": 1000,
        "roi_size": round((in_features / width) ** 0.5),
        "box_convs": count_keys(state, r"box_head\.convs\.\d\.conv\.weight"),
        "box_layers": count_keys(state, r"box_head\.layers\.\d\.weight"),
        "box_width": box_width,
    }
    if "mask_head.logits.bias" in state:
        config_overrides["mask_convs"] = count_keys(state, r"mask_head\.convs\.\d\.conv\.weight")
        config_overrides["mask_width"] = len(state["mask_head.upsample.bias"])
    return config_overrides


def _compensate_zero_eps(state: StateDict) -> None:
    """Rescale the v1 BatchNorm tensors in `state`, which assume eps=0, to give equal outputs with the default eps."""
    for key, variance in state.items():
        if key.endswith(".running_var"):
            weight_key = key.replace("running_var", "weight")
            state[weight_key] = (state[weight_key] * (1 + _EPS / variance.double()).sqrt()).float()
