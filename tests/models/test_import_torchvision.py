"""Compare the outputs of imported torchvision checkpoints with those of torchvision's models."""

import argparse
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from support.batches import make_random_batch
from support.third_party import build_torchvision_rcnn, randomize_weights, rename_to_legacy_keys, save_checkpoint
from torch.testing import assert_close
from torchvision import models
from torchvision.models.detection._utils import overwrite_eps
from torchvision.transforms.functional import to_tensor

import tercel
from tercel import create_model
from tercel.data.collate import collate
from tercel.errors import CheckpointError
from tercel.models.factory import load_network
from tercel.models.passes.fuse import fuse_network

SHORT_SIDE = 224
"""Like the default `min_size` of 800, not a multiple of 64, so torchvision reduces its coarsest anchor stride."""
COCO_CATEGORIES = models.detection.MaskRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"]


@pytest.fixture
def image():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (14, 19, 3), np.uint8)).resize((300, SHORT_SIDE))


def load_model(path, short_side=SHORT_SIDE):
    network = load_network(path)
    network.spec = replace(network.spec, framing=replace(network.framing, size=short_side))
    return tercel.Model(network, precision="fp32", device="cpu")


@torch.no_grad()
def assert_instances_match(model, reference, image):
    reference.transform.postprocess = lambda outputs, *_: outputs  # skip mask pasting
    expected, prediction = reference([to_tensor(image)])[0], model.predict(image, threshold=0.05)
    assert len(prediction) == len(expected["scores"]) >= 10
    # Nearly equal scores can sort differently.
    ids, boxes = torch.tensor(model.spec.category_ids)[prediction.labels], torch.from_numpy(prediction.boxes)
    match_index = ((expected["boxes"][:, None] - boxes).abs().amax(2) + (expected["labels"][:, None] != ids)).argmin(1)
    assert_close(boxes[match_index], expected["boxes"], atol=0.01, rtol=0)
    assert_close(ids[match_index], expected["labels"])
    assert_close(torch.from_numpy(prediction.scores)[match_index], expected["scores"], atol=1e-4, rtol=0)
    if "masks" in expected:
        assert_close(torch.from_numpy(prediction.mask_crops)[match_index], expected["masks"][:, 0], atol=1e-3, rtol=0)


@torch.no_grad()
def assert_label_maps_match(model, reference, image):
    expected = reference(
        models.segmentation.DeepLabV3_ResNet50_Weights.DEFAULT.transforms(resize_size=None)(image)[None]
    )
    expected = expected["out"][0]
    logits = fuse_network(model.network).predict(collate([tercel.Sample(image=np.array(image))])).semantic_logits
    assert expected.std((1, 2)).min() > 1e-3
    assert_close(logits[0, :, : image.height, : image.width], expected, atol=1e-4, rtol=0)
    assert (model.predict(image).label_map == expected.argmax(0).numpy()).mean() > 0.999


@pytest.mark.parametrize(("is_v2", "has_masks"), [(False, True), (True, True), (False, False)])
def test_rcnn_instances_match_torchvision(is_v2, has_masks, image, tmp_path):
    reference = build_torchvision_rcnn(4, is_v2, has_masks, min_size=SHORT_SIDE)
    model = load_model(save_checkpoint(reference.state_dict(), tmp_path / "model.pth"))
    assert model.classes == ["1", "2", "3"]
    assert_instances_match(model, reference, image)


@pytest.mark.parametrize("has_aux_head", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_deeplab_label_map_matches_torchvision(has_aux_head, image, tmp_path):
    reference = randomize_weights(models.segmentation.deeplabv3_resnet50(weights_backbone=None, aux_loss=has_aux_head))
    reference.classifier[4].bias.data.zero_()
    model = load_model(save_checkpoint(reference.state_dict(), tmp_path / "model.pth"))
    voc_class_names = models.segmentation.DeepLabV3_ResNet50_Weights.DEFAULT.meta["categories"]
    assert (model.spec.name, model.classes) == ("deeplabv3-r50", ["background", *voc_class_names[1:]])
    assert_label_maps_match(model, reference, image.resize((75, 50)))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["", "_v2"])
@pytest.mark.parametrize("family", ["fasterrcnn", "maskrcnn"])
def test_full_size_rcnns_match_torchvision_on_a_real_image(family, version, shared_data, tmp_path):
    reference = randomize_weights(models.get_model(f"{family}_resnet50_fpn{version}", weights_backbone=None))
    reference.roi_heads.box_predictor.cls_score.weight.data.mul_(8 if version else 2)
    model = tercel.load(save_checkpoint(reference.state_dict(), tmp_path / "model.pth"), precision="fp32", device="cpu")
    assert model.spec.name == f"{family}-r50{version[1:]}"
    assert_instances_match(
        model, reference, Image.open(shared_data / "pennfudan/PNGImages/FudanPed00001.jpg").resize((834, 800))
    )


def test_published_file_loads_with_legacy_keys_zero_eps_and_80_coco_classes(image, tmp_path, monkeypatch):
    reference, unused_class_indices = (
        build_torchvision_rcnn(91, min_size=SHORT_SIDE),
        [index for index, name in enumerate(COCO_CATEGORIES) if name == "N/A"],
    )
    reference.roi_heads.box_predictor.cls_score.bias.data[unused_class_indices] = -30
    reference.roi_heads.box_predictor.cls_score.bias.data[[1, 13, 90]] = 3
    reference.backbone.body.bn1.running_var[:8], reference.backbone.body.bn1.weight[:8] = 1e-8, 1e-4
    overwrite_eps(reference, 0.0)
    path = save_checkpoint(
        rename_to_legacy_keys(reference.state_dict()), tmp_path / "a.pth", _use_new_zipfile_serialization=False
    )
    assert len(load_model(path).classes) == 90  # an unpublished file may use any class index
    monkeypatch.setattr("tercel.models.importers.recognition.is_published", lambda path: True)
    model = load_model(path)
    assert model.classes == [name for name in COCO_CATEGORIES[1:] if name != "N/A"]
    assert model.classes == [COCO_CATEGORIES[category_id] for category_id in model.spec.category_ids]
    assert_instances_match(model, reference, image)


def test_prefixed_half_precision_checkpoint_equals_its_safetensors_file(tmp_path):
    state = {name: value.half() for name, value in build_torchvision_rcnn(masks=False).state_dict().items()}
    save_file(state, tmp_path / "plain.safetensors")
    prefixed_state = {f"module.{name}": value for name, value in state.items()}
    checkpoint = {"model": prefixed_state, "args": argparse.Namespace(lr=0.02), "epoch": 3, "best": np.float64(0.4)}
    expected = load_network(tmp_path / "plain.safetensors").state_dict()
    assert_close(expected["backbone.body.conv1.weight"], state["backbone.body.conv1.weight"].float())
    assert_close(
        load_network(save_checkpoint(checkpoint, tmp_path / "checkpoint.pth")).state_dict(), expected, atol=0, rtol=0
    )


def test_an_imported_model_saves_and_reloads_identically(image, tmp_path):
    model = load_model(save_checkpoint(build_torchvision_rcnn(is_v2=True).state_dict(), tmp_path / "model.pth"))
    reloaded_model = tercel.load(model.save(tmp_path / "model.safetensors"), precision="fp32", device="cpu")
    assert reloaded_model.spec == model.spec
    expected, actual = model.predict(image, threshold=0), reloaded_model.predict(image, threshold=0)
    assert len(expected)
    for field in ("boxes", "scores", "labels", "mask_crops"):
        assert_close(getattr(actual, field), getattr(expected, field), atol=0, rtol=0)


@torch.no_grad()
def test_fine_tuning_keeps_matching_class_rows_and_rescales_weights_without_changing_features(tmp_path):
    reference = build_torchvision_rcnn(is_v2=True)
    reference.backbone.body.layer2[0].conv1.weight.mul_(8), reference.backbone.fpn.layer_blocks[0][0].weight.mul_(8)
    path = save_checkpoint(reference.state_dict(), tmp_path / "model.pth")
    (tmp_path / "model.classes.txt").write_text("cat\ndog\nowl\n")
    source_network, fine_tuned_network = (
        load_network(path),
        create_model("maskrcnn-r50v2", ["emu", "Dog"], weights=path),
    )
    assert_close(
        fine_tuned_network.box_head.logits.weight[[0, 2]], reference.roi_heads.box_predictor.cls_score.weight[[0, 2]]
    )
    assert_close(fine_tuned_network.box_head.deltas.bias[4:], reference.roi_heads.box_predictor.bbox_pred.bias[8:12])
    assert (
        not fine_tuned_network.config.aligned
        and not fine_tuned_network.config.torchvision_grid
        and fine_tuned_network.spec.source is None
    )
    for layer in ("backbone.body.layer2.0.conv1", "fpn.output.0.conv"):
        assert (
            fine_tuned_network.get_submodule(layer).weight.std() < source_network.get_submodule(layer).weight.std() / 4
        )
    batch = make_random_batch()
    assert_close(
        fine_tuned_network.fpn(fine_tuned_network.extract_features(batch)),
        source_network.fpn(source_network.extract_features(batch)),
        atol=1e-3,
        rtol=1e-3,
    )
    (tmp_path / "model.classes.txt").write_text("background\ncat\ndog\nowl\n")
    with pytest.raises(CheckpointError, match=r"model\.classes\.txt must list 3 unique class names"):
        tercel.load(path)


def test_unsupported_architectures_are_rejected(tmp_path):
    keypoints = build_torchvision_rcnn(masks=False).state_dict() | {"roi_heads.keypoint_head.0.weight": torch.zeros(1)}
    mobilenet_state = models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None).state_dict()
    for state in (keypoints, mobilenet_state, {"conv1.weight": torch.zeros(1)}):
        with pytest.raises(CheckpointError, match=r"other\.pth .* Tercel reads its own files"):
            tercel.load(save_checkpoint(state, tmp_path / "other.pth"))
