"""A model family and a per-instance field that are added from outside the package, only through its registries.

The family is an NMS-free detector on a transformer with a patch size of 14. The field is one xy point per instance.
"""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.exports import cache_traces
from torch import nn

import tercel
from tercel.config import ResizeConfig
from tercel.errors import ConfigError
from tercel.exporter.postprocessing import FIELD_RESCALERS
from tercel.models.backbones.base import Backbone, FeatureInfo
from tercel.models.base import ClassifierLayout, Network, ParameterGroup
from tercel.models.config import ModelConfig, PositiveInt
from tercel.models.family import ModelFamily, Preset, Recipe
from tercel.models.outputs import ModelOutput
from tercel.models.registry import FAMILIES
from tercel.ops.boxes import box_area, clip_boxes_to_image, get_box_centers
from tercel.ops.masked import compute_masked_mean, gather_rows
from tercel.structures.fields import FIELD_TYPES, FieldType
from tercel.tasks import BOXES

PATCH_SIZE, HEAD_COUNT = 14, 12
IMAGE_SIZE = 70, 98
"""Multiples of `PATCH_SIZE` but not of 32. The preset does not resize images of this size."""


@dataclass(frozen=True)
class Points(FieldType):
    def transform(self, values, transform):
        return transform.apply(values)

    def clip(self, values, size):
        return values.clip(0, np.float32(size[::-1]))


def rescale_points(op, points, scale, limit):
    return op.Min(op.Max(op.Mul(points, scale), 0.0), limit)


@dataclass(frozen=True, kw_only=True)
class ToyConfig(ModelConfig):
    width: PositiveInt = 16

    @property
    def output_types(self):
        return (BOXES,)


class ToyTransformer(Backbone):
    size_divisibility = PATCH_SIZE

    def __init__(self, width):
        super().__init__()
        self.feature_info = [FeatureInfo(width, PATCH_SIZE)]
        self.patch_embed = nn.Conv2d(3, width, PATCH_SIZE, PATCH_SIZE)
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)

    def forward(self, images):
        assert images.shape[2] % PATCH_SIZE == 0 and images.shape[3] % PATCH_SIZE == 0
        patches = self.patch_embed(images)
        tokens = self.norm(patches.flatten(2).mT)
        tokens = tokens + F.scaled_dot_product_attention(*self.qkv(tokens)[:, None].chunk(3, -1))[:, 0]
        return [tokens.mT.reshape(patches.shape)]


class ToyDetector(Network):
    """Predicts one instance per patch, with its point inside its box. Every head has three loss terms."""

    def __init__(self, spec, pretrained):
        width = spec.architecture.width
        super().__init__(spec, ToyTransformer(width))
        self.logit_scale = nn.Parameter(torch.ones(1))
        self.classifiers = nn.ModuleList(nn.Linear(width, len(spec.classes)) for _ in range(HEAD_COUNT))
        self.regressors = nn.ModuleList(nn.Linear(width, 6) for _ in range(HEAD_COUNT))

    def get_classifier_layout(self):
        return {f"classifiers.{index}": ClassifierLayout() for index in range(HEAD_COUNT)}

    def get_parameter_groups(self):
        """Set the learning rate of `logit_scale` to 0, unlike the default parameter groups."""
        parameters = dict(self.named_parameters())
        constants = {"logit_scale": parameters.pop("logit_scale")}
        return [ParameterGroup(parameters, False, True), ParameterGroup(constants, False, False, lr_scale=0.0)]

    def encode_images(self, batch):
        """Return the (B, patches, C) tokens, and the (patches, 2) xy centers of the patches."""
        (features,) = self.extract_features(batch)
        y, x = ((torch.arange(length, device=features.device) + 0.5) * PATCH_SIZE for length in features.shape[2:])
        return features.flatten(2).mT, torch.stack(torch.meshgrid(x, y, indexing="xy"), 2).flatten(0, 1)

    def run_head(self, index, tokens, centers):
        """Return the class logits, the box and the point of each patch."""
        fractions = self.regressors[index](tokens).float().sigmoid()
        top_left, bottom_right = centers - 3 - 12 * fractions[..., :2], centers + 3 + 12 * fractions[..., 2:4]
        points = top_left + (0.2 + 0.6 * fractions[..., 4:]) * (bottom_right - top_left)
        return self.classifiers[index](tokens) * self.logit_scale, torch.cat([top_left, bottom_right], 2), points

    def compute_losses(self, batch):
        tokens, centers = self.encode_images(batch)
        patch_index = (get_box_centers(batch.boxes)[:, :, None] - centers).square().sum(3).argmin(2)
        gt_classes = (F.one_hot(batch.labels, len(self.classes)) * batch.valid[..., None]).float()
        gt_scores = (F.one_hot(patch_index, centers.shape[0]).float().mT @ gt_classes).clamp(max=1)
        losses = {}
        for index in range(HEAD_COUNT):
            logits, boxes, points = self.run_head(index, tokens, centers)
            losses[f"class_{index}"] = F.binary_cross_entropy_with_logits(logits, gt_scores)
            for name, values, targets in ("box", boxes, batch.boxes), ("point", points, batch.extra_fields["points"]):
                errors = (gather_rows(values, patch_index) - targets).abs().mean(2) / PATCH_SIZE
                losses[f"{name}_{index}"] = compute_masked_mean(errors, batch.valid)
        return tercel.Losses(losses)

    def predict_candidates(self, batch, threshold=None, limit=100):
        logits, boxes, points = self.run_head(0, *self.encode_images(batch))
        scores, labels = logits.float().sigmoid().max(2)
        boxes = clip_boxes_to_image(boxes, batch.sizes)
        scores, order = (scores * (box_area(boxes) > 0)).topk(scores.shape[1])
        fields = {"points": points, "labels": labels, "boxes": boxes}
        instances = {name: gather_rows(values, order) for name, values in fields.items()}
        return ModelOutput(instances | {"scores": scores * (scores > (threshold or 0))})


TOY_PRESET = Preset(
    ToyConfig(backbone="toy"),
    ResizeConfig(mode="fit", size=IMAGE_SIZE[0], scales=(1.0, 1.0)),
    Recipe(adamw_lr=1e-2, sgd_lr=1e-2, backbone_lr_factor=1.0),
)


def make_item(seed):
    """Return an image of two squares, and its target dict. Each instance's point is a white pixel left of center."""
    rng, image = np.random.default_rng(seed), np.zeros((*IMAGE_SIZE, 3), np.uint8)
    corners = rng.integers(0, 25, (2, 2)) + np.array([[0, 0], [50, 25]])
    for label, (x, y) in enumerate(corners):
        image[y : y + 20, x : x + 20, label] = 200
        image[y + 6, x + 5] = 255
    return image, {"boxes": np.hstack([corners, corners + 20]), "labels": [0, 1], "points": np.add(corners, [5.5, 6.5])}


def stack_fields(prediction):
    """Return (N, 8) rows of xyxy box, score, label and xy point."""
    return np.hstack([prediction.to_numpy(), prediction.extra_fields["points"]])


def assert_rows_match(actual, expected):
    """Compare rows in any order, because nearly equal scores can sort differently."""
    assert actual.shape == expected.shape and len(expected) > 0
    assert abs(expected[:, None] - actual).max(2).min(1).max() < 1e-2


@pytest.fixture(scope="module")
def training_batches():
    """The batches that any `ToyDetector` has been called with."""
    return []


@pytest.fixture(scope="module", autouse=True)
def extended_tables(training_batches):
    def build_network(spec, pretrained):
        network = ToyDetector(spec, pretrained)
        network.register_forward_pre_hook(lambda _, inputs: training_batches.append(inputs[0].map(torch.clone)))
        return network

    family = ModelFamily(config_type=ToyConfig, build_network=build_network, presets={"toy": TOY_PRESET})
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "toy", family)
        patch.setitem(FIELD_TYPES, "points", Points(np.float32, (2,)))
        patch.setitem(FIELD_RESCALERS, Points, rescale_points)
        yield


@pytest.fixture(scope="module")
def run(extended_tables, tmp_path_factory):
    data = {"train": [make_item(seed) for seed in range(16)], "val": [make_item(seed) for seed in (16, 17)]}
    settings = {"epochs": 6, "batch_size": 4, "augment": "light", "val_loss": True, "architecture": {"width": 24}}
    return tercel.train(data, model="toy", device="cpu", out=tmp_path_factory.mktemp("run"), **settings)


@pytest.fixture(scope="module")
def model(run):
    return tercel.load(run, device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def trace_cache():
    with cache_traces():
        yield


@pytest.fixture(scope="module")
def noise_images():
    """A random-noise image of `IMAGE_SIZE` with no identical patches, its 3x upscaled copy, and its transpose."""
    image = np.random.default_rng(0).integers(0, 256, (*IMAGE_SIZE, 3), np.uint8)
    return [image, image.repeat(3, 0).repeat(3, 1), image.transpose(1, 0, 2).copy()]


def test_training_logs_every_loss_term_and_reduces_the_loss(run):
    records = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]
    records = [record for record in records if "loss" in record]
    loss_names = {f"{name}_{index}" for name in ("class", "box", "point") for index in range(HEAD_COUNT)}
    assert len(loss_names) > 32 and loss_names <= records[-1].keys()
    assert records[-1]["loss"] < records[0]["loss"]


def test_training_uses_the_network_parameter_groups(model):
    assert model.network.logit_scale.item() == pytest.approx(1, abs=1e-6)
    assert (model.network.backbone.norm.weight - 1).abs().max() > 1e-3


def test_training_flips_the_points_with_the_pixels(run, training_batches):
    offsets = set()
    for batch in training_batches:
        assert batch.images.shape[2:] == IMAGE_SIZE
        points = batch.extra_fields["points"][batch.valid]
        x, y = points.long().unbind(1)
        assert (batch.images[batch.valid.nonzero()[:, 0], :, y, x] == 255).all()
        offsets.update((points[:, 0] - batch.boxes[batch.valid][:, 0]).tolist())
    assert offsets == {5.5, 14.5}


def test_prediction_rescales_the_points_to_the_image(model, noise_images):
    original_rows, upscaled_rows = (stack_fields(model.predict(image, 0)) for image in noise_images[:2])
    assert_rows_match(upscaled_rows, original_rows * [3, 3, 3, 3, 1, 1, 3, 3])


def test_flip_augmentation_inverts_the_point_transform(model, noise_images):
    image = noise_images[0]
    points = model.predict(image, 0).extra_fields["points"]
    mirrored_points = model.predict(image[:, ::-1], 0).extra_fields["points"] * [-1, 1] + [IMAGE_SIZE[1], 0]
    prediction = model.predict(image, 0, flip=True)
    actual = prediction.extra_fields["points"]
    is_original, is_mirrored = (abs(actual[:, None] - view).max(2).min(1) < 1e-3 for view in (points, mirrored_points))
    assert (is_original | is_mirrored).all() and is_original.any() and is_mirrored.any()
    assert ((prediction.boxes[:, :2] <= actual) & (actual <= prediction.boxes[:, 2:])).all()


def test_saved_model_reloads_with_identical_predictions(model, noise_images, tmp_path):
    reloaded_model = tercel.load(model.save(tmp_path / "toy.safetensors"), device="cpu", precision="fp32")
    assert reloaded_model.spec == model.spec and reloaded_model.spec.architecture == ToyConfig(backbone="toy", width=24)
    np.testing.assert_array_equal(
        *(stack_fields(source.predict(noise_images[0], 0)) for source in (reloaded_model, model))
    )


@pytest.mark.usefixtures("trace_cache")
@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_export_matches_the_model(model, noise_images, format, tmp_path):
    exported_model = tercel.load(tercel.export(model, format, out=tmp_path))
    session = exported_model.predictor.session
    assert (session.metadata["nms"], session.metadata["nms_iou"]) == ("false", "null")
    for image in noise_images:
        for options in ({}, {"flip": True}, {"multi_label": True}):
            assert_rows_match(
                *(stack_fields(source.predict(image, 0, **options)) for source in (exported_model, model))
            )
        outputs, expected = session.run(image[None]), model.predict(image, 0)
        assert_rows_match(outputs["points"][0, : outputs["count"][0]], expected.extra_fields["points"])


@pytest.mark.usefixtures("trace_cache")
def test_export_rejects_a_field_type_without_a_rescaler(model, tmp_path, monkeypatch):
    monkeypatch.delitem(FIELD_RESCALERS, Points)
    with pytest.raises(ConfigError, match=r"`points`.*FIELD_RESCALERS"):
        tercel.export(model, out=tmp_path)
    assert not any(tmp_path.iterdir())
