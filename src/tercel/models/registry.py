"""The table of model families, and lookups by preset name. It does not import torch."""

from tercel.errors import make_unknown_choice_error
from tercel.models.deeplab.family import DEEPLAB_FAMILY
from tercel.models.family import ModelFamily, Preset, PretrainedWeights
from tercel.models.ppyoloe.family import PPYOLOE_FAMILY
from tercel.models.rcnn.family import RCNN_FAMILY
from tercel.tasks import Task

FAMILIES: dict[str, ModelFamily] = {"rcnn": RCNN_FAMILY, "ppyoloe": PPYOLOE_FAMILY, "deeplab": DEEPLAB_FAMILY}
_DEFAULT_PRESET_PREFIXES = {"detection": "fasterrcnn", "instance": "maskrcnn", "semantic": "deeplabv3"}


def list_presets() -> dict[str, Preset]:
    return {name: preset for family in FAMILIES.values() for name, preset in family.presets.items()}


def list_pretrained_weights() -> dict[str, PretrainedWeights]:
    """Return the published COCO weights of all families, by preset name."""
    return {name: weights for family in FAMILIES.values() for name, weights in family.pretrained_weights.items()}


def get_family(preset_name: str) -> ModelFamily:
    for family in FAMILIES.values():
        if preset_name in family.presets:
            return family
    raise make_unknown_choice_error("model", preset_name, list_presets(), "`tercel models` lists them.")


def get_preset(preset_name: str) -> Preset:
    return get_family(preset_name).presets[preset_name]


def list_initial_weights(name: str) -> list[str]:
    """Return the keywords that `weights` accepts for preset `name`, with the default first."""
    has_coco, has_imagenet = name in list_pretrained_weights(), get_preset(name).has_pretrained_backbone
    return ["coco"] * has_coco + ["imagenet"] * has_imagenet + ["none"]


def get_default_preset_name(task: Task, prefer_large: bool) -> str:
    return f"{_DEFAULT_PRESET_PREFIXES[task]}-{'r50' if prefer_large else 'r18'}"
