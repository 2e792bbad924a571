"""Identification of the ResNet in an imported state dict."""

from typing import Any

from tercel.models.importers.common import StateDict, count_keys
from tercel.models.registry import get_preset

_DEPTHS = {(8, False): 18, (16, False): 34, (16, True): 50, (33, True): 101, (50, True): 152}
"""The ResNet depth, by (block count, whether the blocks are bottlenecks)."""


def match_resnet_preset(prefix: str, state: StateDict, version_suffix: str = "") -> tuple[str, dict[str, Any]]:
    """Return the name of the closest preset, and a `backbone` override if the ResNet differs from that preset's."""
    block_count = count_keys(state, r"backbone\.body\.layer\d\.\d+\.conv1\.weight")
    depth = _DEPTHS[block_count, "backbone.body.layer1.0.conv3.weight" in state]
    name = f"{prefix}-r50{version_suffix}" if version_suffix or depth not in (18, 101) else f"{prefix}-r{depth}"
    matches_preset = get_preset(name).architecture.backbone.startswith(f"resnet{depth}.")
    return name, {} if matches_preset else {"backbone": f"resnet{depth}"}
