"""Conversion of torchvision's DeepLabV3 on ResNets."""

from tercel.data.readers import voc
from tercel.models.importers.common import ImportedWeights, StateDict, rename_keys
from tercel.models.importers.resnet import match_resnet_preset

_KEY_RULES = {
    r"^backbone\.": "backbone.body.",
    r"^classifier\.0\.convs\.4\.1": "aspp.pooling.conv",
    r"^classifier\.0\.convs\.4\.2": "aspp.pooling.norm",
    r"^classifier\.0\.convs": "aspp.branches",
    r"^classifier\.0\.project": "aspp.project",
    r"^classifier\.1": "refine.0.conv",
    r"^classifier\.2": "refine.0.norm",
    r"^classifier\.4": "logits",
    r"^aux_classifier\.4": "aux.2",
    r"^aux_classifier": "aux.0",
    r"(branches\.\d|project|aux\.0)\.0\.": r"\1.conv.",
    r"(branches\.\d|project|aux\.0)\.1\.": r"\1.norm.",
}


def import_torchvision_weights(source_state: StateDict, is_published: bool) -> ImportedWeights:
    state = rename_keys(source_state, _KEY_RULES)
    preset_name, backbone_config = match_resnet_preset("deeplabv3", state)
    config_overrides = {"output_stride": 8, "width": state["logits.weight"].shape[1], "torchvision_grid": True}
    return ImportedWeights(
        preset_name=preset_name,
        config_overrides=config_overrides | backbone_config | ({} if "aux.2.bias" in state else {"aux_weight": 0.0}),
        state=state,
        category_ids=range(len(state["logits.bias"])),
        default_classes=dict(enumerate(["background", *voc.CLASSES])),
    )
