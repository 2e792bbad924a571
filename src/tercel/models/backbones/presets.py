"""The backbone settings of each preset size, as `ModelConfig` fields. Does not import torch."""

from typing import Any

BACKBONE_PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "backbone": "resnet10t",
        "backbone_args": {"channels": [24, 48, 64, 96], "stem_width": 16},
        "backbone_norm": "batch",
        "frozen_stages": 0,
    },
    "mobilenet": {"backbone": "mobilenetv3_large_100.ra_in1k"},
    "r18": {"backbone": "resnet18.tv_in1k"},
    "r50": {"backbone": "resnet50.a1_in1k"},
    "r101": {"backbone": "resnet101.a1_in1k"},
}
