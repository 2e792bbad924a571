"""Small torchvision models, and weights files in PaddleDetection's format."""

import pickle
import re

import numpy as np
import torch
import torchvision
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, mask_rcnn
from torchvision.ops import FrozenBatchNorm2d

from support.batches import perturb_parameters

WIDTH = 32


def build_torchvision_rcnn(num_classes=4, is_v2=False, masks=True, **options):
    """Build a narrow version of torchvision's v1 or v2 R-CNN on a ResNet-18. `num_classes` includes the background."""
    norm = FrozenBatchNorm2d if is_v2 else None
    body = torchvision.models.resnet18(norm_layer=FrozenBatchNorm2d)
    backbone = detection.backbone_utils.BackboneWithFPN(
        body, {f"layer{stage}": str(stage - 1) for stage in range(1, 5)}, [64, 128, 256, 512], WIDTH, norm_layer=norm
    )
    conv_head = faster_rcnn.FastRCNNConvFCHead((WIDTH, 7, 7), [WIDTH] * 2, [64], norm)
    options |= {
        "rpn_head": detection.rpn.RPNHead(WIDTH, 3, 1 + is_v2),
        "box_head": conv_head if is_v2 else faster_rcnn.TwoMLPHead(WIDTH * 49, 64),
        "box_predictor": faster_rcnn.FastRCNNPredictor(64, num_classes),
    }
    if masks:
        options["mask_head"] = mask_rcnn.MaskRCNNHeads(WIDTH, [WIDTH] * 2, 1, norm)
        options["mask_predictor"] = mask_rcnn.MaskRCNNPredictor(WIDTH, WIDTH, num_classes)
    return randomize_weights((detection.MaskRCNN if masks else detection.FasterRCNN)(backbone, **options))


@torch.no_grad()
def randomize_weights(model):
    """Sample variance-preserving weights for `model`, and perturb its norms and biases."""
    for name, value in model.state_dict().items():
        if value.ndim > 1:
            value.normal_(0, (0.05 if "bbox_pred" in name else 1) ** 0.5 / value[0].numel() ** 0.5)
    return perturb_parameters(model).eval()


def save_checkpoint(content, path, **options):
    torch.save(content, path, **options)
    return path


def rename_to_legacy_keys(state):
    """Rename the keys of `state` to those in the published v1 files, which torchvision still loads."""
    keys_text = "\n".join(state)
    keys_text = re.sub(r"(_blocks\.\d)\.0", r"\1", keys_text).replace("head.conv.0.0", "head.conv")
    keys_text = re.sub(r"mask_head\.(\d)\.0", lambda match: f"mask_head.mask_fcn{int(match[1]) + 1}", keys_text)
    return dict(zip(keys_text.split(), state.values(), strict=True))


def get_paddle_shapes(width, depth, is_plus, classes):
    """Return the shape of every PP-YOLOE tensor, by its name in PaddleDetection."""
    shapes = {}

    def add_conv_norm(name, in_channels, out_channels, kernel_size=1):
        shapes[f"{name}.conv.weight"] = out_channels, in_channels, kernel_size, kernel_size
        shapes.update({f"{name}.bn.{suffix}": (out_channels,) for suffix in ("weight", "bias", "_mean", "_variance")})

    def add_conv(name, in_channels, out_channels, kernel_size=1):
        shapes.update(
            {f"{name}.weight": (out_channels, in_channels, kernel_size, kernel_size), f"{name}.bias": (out_channels,)}
        )

    def add_stage(name, blocks_name, in_channels, hidden_channels, out_channels, block_count, alpha=False):
        add_conv_norm(f"{name}.conv1", in_channels, hidden_channels)
        add_conv_norm(f"{name}.conv2", in_channels, hidden_channels)
        for block in (f"{name}.{blocks_name}.{index}" for index in range(round(block_count * depth))):
            for layer, kernel_size in (("conv1", 3), ("conv2.conv1", 3), ("conv2.conv2", 1)):
                add_conv_norm(f"{block}.{layer}", hidden_channels, hidden_channels, kernel_size)
            shapes.update({f"{block}.conv2.alpha": (1,)} if alpha else {})
        add_conv_norm(f"{name}.conv3", 2 * hidden_channels, out_channels)

    widths = [int(64 * width) << level for level in range(5)]
    neck_widths = [int(768 * width) >> level for level in range(3)]
    for index, sizes in enumerate([(3, widths[0] // 2), (widths[0] // 2,) * 2, (widths[0] // 2, widths[0])], 1):
        add_conv_norm(f"backbone.stem.conv{index}", *sizes, 3)
    for index, block_count in enumerate((3, 6, 6, 3)):
        name, hidden_channels = f"backbone.stages.{index}", widths[index] * 3 // 2
        add_conv_norm(f"{name}.conv_down", widths[index], hidden_channels, 3)
        add_conv(f"{name}.attn.fc", hidden_channels, hidden_channels)
        add_stage(name, "blocks", hidden_channels, hidden_channels // 2, widths[index + 1], block_count, is_plus)
    add_conv_norm("neck.fpn_stages.0.0.convs.spp.conv", 2 * neck_widths[0], neck_widths[0] // 2)
    for level, channels in enumerate(neck_widths):
        in_channels = widths[4 - level] + channels * (level > 0)
        add_stage(f"neck.fpn_stages.{level}.0", "convs", in_channels, channels // 2, channels, 3)
        if level < 2:
            add_conv_norm(f"neck.fpn_routes.{level}", channels, channels // 2)
            add_conv_norm(f"neck.pan_routes.{level}", channels // 2, channels // 2, 3)
            add_stage(f"neck.pan_stages.{level}.0", "convs", channels * 3 // 2, channels // 2, channels, 3)
        for branch, out_channels in (("cls", classes), ("reg", 68)):
            name = f"yolo_head.stem_{branch}.{level}"
            add_conv(f"{name}.fc", channels, channels)
            add_conv_norm(f"{name}.conv", channels, channels)
            add_conv(f"yolo_head.pred_{branch}.{level}", channels, out_channels, 3)
    return shapes | {"yolo_head.proj_conv.weight": (1, 17, 1, 1)}


def make_paddle_weights(width=0.5, depth=0.33, is_plus=True, classes=80):
    """Return seeded random PP-YOLOE weights, by their names in PaddleDetection."""
    rng, arrays = np.random.RandomState(0), {}
    for name, shape in sorted(get_paddle_shapes(width, depth, is_plus, classes).items()):
        values = rng.uniform(-1, 1, shape).astype(np.float32)
        if len(shape) > 1:
            arrays[name] = values * np.float32((5.5 / values[0].size) ** 0.5)
        else:
            arrays[name] = values / 4 + name.endswith(("bn.weight", "_variance", "alpha"))
    return arrays | {"yolo_head.proj_conv.weight": np.arange(17, dtype=np.float32).reshape(1, 17, 1, 1)}


def write_paddle_file(path, protocol=4, **architecture):
    arrays = make_paddle_weights(**architecture)
    path.write_bytes(pickle.dumps(arrays | {"StructuredToParameterName@@": dict.fromkeys(arrays, "w_0")}, protocol))
    return path
