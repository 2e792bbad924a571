import json

import pytest
import timm
import torch
from safetensors.torch import save_file
from support.batches import FAMILIES, make_random_batch, perturb_parameters
from torch.testing import assert_close

import tercel
from tercel import create_model
from tercel.errors import CheckpointError, ConfigError
from tercel.models.backbones.timm_cnn import build_timm_cnn_backbone
from tercel.models.config import ModelConfig
from tercel.models.passes.fuse import fuse_network
from tercel.models.registry import list_presets
from tercel.runs.format_version import FORMAT_VERSION

FAST_PRESETS = [
    *FAMILIES,
    "maskrcnn-mobilenet",
    "maskrcnn-r50v2",
    "ppyoloe-r18",
    "ppyoloe-s",
    "deeplabv3plus-mobilenet",
    "deeplabv3-r18",
]


@pytest.mark.parametrize(
    "preset", [name if name in FAST_PRESETS else pytest.param(name, marks=pytest.mark.slow) for name in list_presets()]
)
def test_every_preset_trains_all_its_parameters_and_predicts(preset):
    overrides = {"roi_samples": 16, "test_proposals": 16} if "rcnn" in preset else {}
    network = perturb_parameters(create_model(preset, 3, weights="none", image_size=64, **overrides))
    total_loss = network(make_random_batch()).total
    total_loss.backward()
    assert 0 < total_loss < 100
    assert [name for name, value in network.named_parameters() if value.requires_grad and value.grad is None] == []
    assert tercel.Model(network).predict(torch.rand(3, 50, 70), threshold=0).size == (50, 70)


@pytest.mark.parametrize("preset_name", FAMILIES)
def test_saved_weights_produce_identical_predictions(preset_name, tmp_path):
    model = tercel.Model(perturb_parameters(create_model(preset_name, ["a", "b"], image_size=64)), precision="fp32")
    reloaded_model = tercel.load(model.save(tmp_path / "output" / "weights.safetensors"), precision="fp32")
    image = torch.rand(3, 50, 70)
    expected, actual = model.predict(image, threshold=0), reloaded_model.predict(image, threshold=0)
    assert reloaded_model.spec == model.spec
    assert len(expected) or expected.label_map is not None
    for field in ("boxes", "scores", "labels", "mask_crops", "label_map"):
        assert_close(getattr(actual, field), getattr(expected, field), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_large_100", "densenet121", "resnetv2_50", "convnext_atto"])
@torch.no_grad()
def test_frozen_folded_and_fused_backbones_match_timm(name):
    backbone = perturb_parameters(build_timm_cnn_backbone(ModelConfig(backbone=name), False))
    reference = timm.create_model(name, features_only=True, out_indices=(-4, -3, -2, -1)).eval()
    missing_keys = reference.load_state_dict(backbone.body.state_dict(), strict=False).missing_keys
    assert all(key.endswith("num_batches_tracked") for key in missing_keys)
    images = torch.randn(2, 3, 64, 64)
    for _ in range(2):
        for actual, expected in zip(backbone(images), reference(images), strict=True):
            assert (actual - expected).norm() < 1e-3 * expected.norm()
        backbone = fuse_network(backbone)


def test_the_stem_and_first_stage_are_frozen_and_no_frozen_scale_is_zero():
    body = create_model("fasterrcnn-r18", 1, weights="none").backbone.body
    frozen_modules = {name.split(".")[0] for name, parameter in body.named_parameters() if not parameter.requires_grad}
    assert frozen_modules == {"conv1", "layer1"}
    assert all((module.scale > 0).all() for module in body.modules() if hasattr(module, "scale"))


@pytest.mark.parametrize(
    ("backbone", "message"), [("resnet_18", "Did you mean 'resnet18'"), ("vit_tiny_patch16_224", "is not supported")]
)
def test_unsupported_backbones_are_rejected(backbone, message):
    with pytest.raises(ConfigError, match=message):
        create_model("fasterrcnn-r18", 1, weights="none", backbone=backbone)


def test_fine_tuning_keeps_the_rows_of_classes_with_the_same_name(tmp_path):
    source_network = perturb_parameters(create_model("maskrcnn-tiny", ["cat", "dog", "owl"], fpn_width=16))
    fine_tuned_network = create_model(
        "maskrcnn-tiny", ["emu", "cat"], weights=tercel.Model(source_network).save(tmp_path / "source.safetensors")
    )
    assert_close(fine_tuned_network.fpn.state_dict(), source_network.fpn.state_dict())
    assert_close(fine_tuned_network.box_head.logits.weight[[0, 2]], source_network.box_head.logits.weight[[0, 1]])
    assert_close(fine_tuned_network.box_head.deltas.bias[4:], source_network.box_head.deltas.bias[:4])
    assert_close(fine_tuned_network.mask_head.logits.weight[1], source_network.mask_head.logits.weight[0])
    assert not fine_tuned_network.box_head.deltas.bias[:4].any()
    with pytest.raises(CheckpointError, match="does not match ppyoloe-tiny"):
        create_model("ppyoloe-tiny", 2, weights=tmp_path / "source.safetensors")


def test_unrecognized_and_newer_weights_files_are_rejected(tmp_path):
    (tmp_path / "text").write_text("weights")
    save_file({"weight": torch.zeros(1)}, tmp_path / "unrecognized")
    save_file({}, tmp_path / "newer", {"tercel_format": str(FORMAT_VERSION + 1), "spec": json.dumps({})})
    for file_name, message in (
        ("text", "not a weights file"),
        ("unrecognized", "contains no model"),
        ("newer", "Upgrade Tercel"),
    ):
        with pytest.raises(CheckpointError, match=message):
            tercel.load(tmp_path / file_name)


@pytest.mark.parametrize("norm", ["frozen", "batch"])
@torch.no_grad()
def test_rescaling_large_pretrained_weights_keeps_the_outputs(norm, monkeypatch):
    pretrained_model = perturb_parameters(
        timm.create_model("resnet18", features_only=True, out_indices=(-4, -3, -2, -1))
    ).eval()
    pretrained_model.layer2[0].conv1.weight.mul_(8)
    images = torch.randn(2, 3, 64, 64)
    expected, initial_std = pretrained_model(images), pretrained_model.layer2[0].conv1.weight.std()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: pretrained_model)
    backbone = build_timm_cnn_backbone(ModelConfig(backbone="resnet18", backbone_norm=norm), True).eval()
    assert backbone.body.layer2[0].conv1.weight.std() < initial_std / 4
    assert_close(backbone(images), expected, atol=1e-3, rtol=1e-4)
