"""Conversion of PaddleDetection's PP-YOLOE and PP-YOLOE+."""

import re

from tercel.models.importers.coco import COCO_CLASSES
from tercel.models.importers.common import ImportedWeights, StateDict, count_keys, rename_keys

_SIZE_BY_STEM_WIDTH = {32: "s", 48: "m", 64: "l", 80: "x"}
_CONSTANT_KEYS = re.compile(r"yolo_head\.(proj|anchor_points|stride_tensor)")

_STAGE = r"((?:stages\.\d\.1|down\.\d|up\.\d)\.)"
_KEY_RULES = {
    r"stem\.conv(\d)": lambda match: f"stem.{int(match[1]) - 1}",
    r"^(backbone\.stages\.\d)\.": r"\1.1.",
    r"\.1\.conv_down": ".0",
    r"fpn_stages\.(\d)\.0": r"down.\1",
    r"fpn_routes": "narrow",
    # Paddle indexes the bottom-up path from the coarsest level.
    r"pan_stages\.(\d)\.0": lambda match: f"up.{1 - int(match[1])}",
    r"pan_routes\.(\d)": lambda match: f"shrink.{1 - int(match[1])}",
    _STAGE + r"conv1": r"\1bypass",
    _STAGE + r"conv2": r"\1enter",
    _STAGE + r"conv3": r"\1project",
    _STAGE + r"(blocks|convs)": r"\1inner",
    _STAGE + r"attn": r"\1gate",
    r"spp\.conv": "spp.project",
    r"conv2\.conv1": "rep.wide",
    r"conv2\.conv2": "rep.narrow",
    r"conv2\.alpha": "rep.alpha",
    r"\.conv1\.": ".conv.",
    r"yolo_head\.stem_cls\.(\d)": r"heads.\1.class_stem",
    r"yolo_head\.stem_reg\.(\d)": r"heads.\1.box_stem",
    r"_stem\.fc": "_stem.0.fc",
    r"_stem\.conv": "_stem.1",
    r"yolo_head\.pred_cls\.(\d)": r"heads.\1.logits",
    r"yolo_head\.pred_reg\.(\d)": r"heads.\1.sides",
    r"\.bn\.": ".norm.",
    r"\._mean": ".running_mean",
    r"\._variance": ".running_var",
}


def import_paddle_weights(source_state: StateDict, is_published: bool) -> ImportedWeights:
    parameters = {name: value for name, value in source_state.items() if not _CONSTANT_KEYS.match(name)}
    state = rename_keys(parameters, _KEY_RULES)
    spp_index = (count_keys(state, r"neck\.down\.0\.inner\.\d\.conv\.conv\.weight") + 1) // 2

    def get_block_index(match: re.Match[str]) -> str:
        return str(spp_index if match[0] == "spp" else int(match[0]) + (int(match[0]) >= spp_index))

    state = rename_keys(state, {r"(?<=down\.0\.inner\.)\w+": get_block_index})
    state = {name: value.flatten(1) if name.endswith("fc.weight") else value for name, value in state.items()}
    prefix = "ppyoloeplus" if count_keys(state, r".*\.alpha") else "ppyoloe"
    num_classes = len(state["heads.0.logits.bias"])
    return ImportedWeights(
        preset_name=f"{prefix}-{_SIZE_BY_STEM_WIDTH[len(state['backbone.stem.2.conv.weight'])]}",
        config_overrides={"bins": len(state["heads.0.sides.bias"]) // 4},
        state=state,
        category_ids=list(COCO_CLASSES) if num_classes == len(COCO_CLASSES) else range(num_classes),
        default_classes=COCO_CLASSES,
    )
