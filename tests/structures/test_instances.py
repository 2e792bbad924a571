"""Seeded property tests of `Instances`, and of a custom field that is registered from outside the package."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.files import write_noise_image
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as reference

from tercel import Augment, Dataset, Loader, Sample, masks
from tercel.config import DataConfig, ResizeConfig
from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord, InstanceAnnotations
from tercel.data.collate import collate
from tercel.data.files.directory import DatasetDirectory
from tercel.data.imaging import image_io
from tercel.data.transforms import functional
from tercel.data.transforms.augment import SampleRNG
from tercel.errors import ConfigError, DataError
from tercel.structures import FIELD_TYPES, CoordinateTransform, FieldType, Instances

SIZE = 96, 128
SEEDS = range(8)


@dataclass(frozen=True)
class Points(FieldType):
    """One xy point per instance."""

    def transform(self, values, transform):
        return transform.apply(values)


@pytest.fixture(autouse=True)
def register_points(monkeypatch):
    monkeypatch.setitem(FIELD_TYPES, "points", Points(np.float32, (2,), fill_value=-1))


def make_random_sample(seed, count=None):
    """Return a `Sample` with `count` instances (default: `seed`), unique labels, and a random point in each box."""
    rng, count = np.random.default_rng(seed), seed if count is None else count
    corners, box_sizes = rng.integers(0, 56, (count, 2)), rng.integers(16, 40, (count, 2))
    return Sample(
        image=rng.integers(0, 256, (*SIZE, 3), np.uint8),
        boxes=np.hstack([corners, corners + box_sizes]).astype(np.float32),
        labels=np.arange(count),
        crowd=np.zeros(count, bool),
        extra_fields={"points": (corners + rng.random((count, 2)) * box_sizes).astype(np.float32)},
    )


def apply_reference(function, sample, *arguments):
    """Return the boxes and points of `sample` after the torchvision `function`. Points are zero-area boxes."""
    rows = np.concatenate([sample.boxes, np.tile(sample.extra_fields["points"], 2)])
    boxes = function(tv_tensors.BoundingBoxes(rows, format="XYXY", canvas_size=SIZE), *arguments).numpy()
    return boxes[: len(sample.boxes)], boxes[len(sample.boxes) :, :2]


def paste_masks(sample):
    """Return the (N, H, W) bitmaps of `sample.masks`."""
    patches = (
        masks.paste_crop(np.float32(crop), box, sample.size)
        for crop, box in zip(sample.masks, sample.boxes, strict=True)
    )
    bitmaps = [masks.decode_rle(masks.encode_patch(patch, sample.size)) for patch in patches]
    return np.reshape(bitmaps, (-1, *sample.size))


@pytest.mark.parametrize("seed", SEEDS)
def test_select_and_keep_index_every_field(seed):
    sample, rng = make_random_sample(seed), np.random.default_rng(seed)
    for index in (rng.random(seed) < 0.5, rng.permutation(seed), slice(1, None, 2)):
        expected = {name: values[index] for name, values in sample.instances.fields.items()}
        np.testing.assert_equal(sample.instances.select(index).fields, expected)
        np.testing.assert_equal(sample.keep(index).instances.fields, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_concatenate_inverts_select_and_fills_missing_fields(seed):
    instances = make_random_sample(seed).instances
    parts = [instances.select(slice(seed // 2)), instances.select(slice(seed // 2, None))]
    np.testing.assert_equal(Instances.concatenate(parts).fields, instances.fields)
    points = Instances.concatenate([Instances({"boxes": np.ones((2, 4), np.float32)}), instances]).fields["points"]
    assert_array_equal(points, [[-1, -1], [-1, -1], *instances.fields["points"]])


def test_collate_pads_every_field_with_its_fill_value():
    samples = [make_random_sample(9), make_random_sample(0), replace(make_random_sample(3), extra_fields={})]
    tensors = collate(samples).get_tensors()
    assert tensors["points"].shape == (3, 16, 2) and tensors["valid"].sum(1).tolist() == [9, 0, 3]
    for name in ("boxes", "labels", "crowd", "points"):
        for sample, padded_values in zip(samples, tensors[name].numpy(), strict=True):
            values = sample.instances.fields.get(name, padded_values[:0])
            assert_array_equal(padded_values[: len(values)], values)
            assert (padded_values[len(values) :] == FIELD_TYPES[name].fill_value).all()


def test_collate_pads_images_and_label_maps():
    small_sample = functional.resize(replace(make_random_sample(1), label_map=np.ones(SIZE, np.int16)), (40, 50))
    batch = collate([small_sample, make_random_sample(2)], size_divisibility=14)
    assert batch.images.shape == (2, 3, 98, 140) and batch.images[0].sum() == small_sample.image.sum()
    assert (batch.label_map[0, :40, :50] == 1).all() and (batch.label_map != -1).sum() == 40 * 50


@pytest.mark.parametrize("seed", SEEDS[1:])
@pytest.mark.parametrize(("function_name", "arguments"), [("horizontal_flip", ()), ("resize", ((41, 300),))])
def test_flip_and_resize_match_torchvision(function_name, arguments, seed):
    sample = make_random_sample(seed)
    actual = getattr(functional, function_name)(sample, *arguments)
    expected_boxes, expected_points = apply_reference(getattr(reference, function_name), sample, *arguments)
    assert_allclose(actual.boxes, expected_boxes, atol=1e-4)
    assert_allclose(actual.extra_fields["points"], expected_points, atol=1e-4)
    assert actual.boxes.dtype == actual.extra_fields["points"].dtype == np.float32


@pytest.mark.parametrize("seed", SEEDS)
def test_crop_matches_torchvision(seed):
    sample = make_random_sample(seed, 20)
    top, left, height, width = np.random.default_rng(seed).integers(10, 48, 4).tolist()
    actual = functional.crop(sample, top, left, (height, width))
    expected_boxes, _ = apply_reference(reference.crop, sample, top, left, height, width)
    areas, original_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (expected_boxes, sample.boxes))
    assert_array_equal(actual.labels, np.flatnonzero(areas))
    assert_array_equal(actual.boxes, expected_boxes[actual.labels])
    assert_array_equal(actual.crowd, (areas < original_areas / 4)[actual.labels])
    assert_allclose(
        actual.extra_fields["points"], sample.extra_fields["points"][actual.labels] - [left, top], atol=1e-5
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_masks_match_cropped_flipped_and_transposed_bitmaps(seed):
    triangles = np.tri(masks.MASK_CROP_SIZE, k=-10, dtype=np.uint8)[None].repeat(6, 0)
    sample = replace(make_random_sample(seed, 6), masks=triangles)
    bitmaps, transposed_instances = paste_masks(sample), sample.instances.transform(CoordinateTransform(transpose=True))
    cases = [
        (functional.horizontal_flip(sample), bitmaps[..., ::-1]),
        (functional.crop(sample, 20, 30, (50, 40)), bitmaps[:, 20:70, 30:70]),
        (
            sample.with_instances(transposed_instances, image=sample.image.transpose(1, 0, 2)),
            bitmaps.transpose(0, 2, 1),
        ),
    ]
    for transformed_sample, expected in cases:
        actual = np.zeros_like(expected)
        actual[transformed_sample.labels] = paste_masks(transformed_sample)
        assert (actual != expected).sum() < 0.05 * expected.sum()


@pytest.mark.parametrize("mode", ["fit", "stretch", "crop"])
@pytest.mark.parametrize("strength", ["light", "strong"])
def test_custom_field_stays_aligned_with_the_image_under_augmentation(mode, strength):
    """The label map marks a disc around each point, and "strong" includes mosaics."""
    samples, (y, x) = [make_random_sample(seed, 1) for seed in SEEDS], np.indices(SIZE) + 0.5
    for index, sample in enumerate(samples):
        ((point_x, point_y),) = sample.extra_fields["points"]
        samples[index] = replace(sample, label_map=(np.hypot(x - point_x, y - point_y) < 5).astype(np.int16))
    augment, checked_count = Augment(ResizeConfig(mode=mode, size=96), strength), 0
    for seed in range(24):
        sample = augment(samples[seed % len(samples)], SampleRNG([seed], seed / 24, samples))
        points = sample.extra_fields["points"]
        is_visible = ((points > sample.boxes[:, :2]) & (points < sample.boxes[:, 2:])).all(1)
        columns, rows = points[is_visible].astype(int).T
        assert (sample.label_map[rows, columns] == 1).all()
        checked_count += is_visible.sum()
    assert checked_count >= 12


def test_mixup_keeps_the_custom_field_of_both_samples():
    sample, overlay = make_random_sample(2), make_random_sample(3)
    mixed_sample = Augment(ResizeConfig(mode="fit", size=96), "none", mixup=1)(sample, SampleRNG([0], 0, [overlay]))
    assert_array_equal(
        mixed_sample.extra_fields["points"], [*sample.extra_fields["points"], *overlay.extra_fields["points"]]
    )


def test_unregistered_field_or_invalid_field_shape_raises():
    with pytest.raises(ConfigError, match="Did you mean 'points'"):
        functional.horizontal_flip(replace(make_random_sample(2), extra_fields={"point": np.zeros((2, 2))}))
    with pytest.raises(DataError, match=r"`points` must have shape \(2, 2\)"):
        collate([replace(make_random_sample(2), extra_fields={"points": np.zeros((3, 2))})])


def test_target_dict_passes_only_registered_fields():
    image, boxes = np.zeros((64, 64, 3), np.uint8), [[0, 0, 9, 9], [5, 5, 5, 5], [10, 10, 30, 30]]
    target = {"boxes": boxes, "labels": [0, 0, 1], "points": torch.tensor([[1, 2], [5, 5], [20, 21]])}
    items = [(image, target | {"image_id": 7, "scores": [1]}), (image, {"boxes": [], "labels": [], "points": []})]
    split = Dataset.open(items)["train"]
    assert split[0].extra_fields.keys() == {"points"} and split[1].extra_fields["points"].shape == (0, 2)
    assert split[[1, 0]].get_annotations(1).extra_fields["points"].tolist() == [[1, 2], [20, 21]]
    (batch,) = Loader(split, 2, shuffle=False)
    assert batch.extra_fields["points"][batch.valid].tolist() == [[1, 2], [20, 21]]
    for points in ([[1, 2]], "abc"):
        with pytest.raises(DataError, match="Item 0: `points` must"):
            Dataset.open([(image, target | {"points": points})])


@pytest.mark.parametrize(("orientation", "axis_order"), [*((tag, "xy") for tag in range(1, 9)), (1, "yx")])
def test_annotation_columns_are_aligned_and_propagate_to_the_sample(tmp_path, orientation, axis_order):
    write_noise_image(tmp_path / "a.jpg", SIZE, orientation)
    annotations = InstanceAnnotations.from_columns([0], [[10, 20, 50, 70]], [0], [False], [False], [np.nan], [None])
    annotations = replace(annotations, extra_fields={"points": np.array([[12.5, 60.5]])})
    table = AnnotationTable([ImageRecord("a.jpg", "a.json", SIZE)], ["cat"], annotations)
    source = AnnotationSource("custom", ("detection",), "a.json", lambda config, diagnostics: table)
    config = DataConfig(exif_frame="raw", axis_order=axis_order)
    sample = Dataset.from_source(DatasetDirectory.open(tmp_path, None), source, config)["train"][0]
    stored_image = np.zeros(SIZE, np.uint8)
    stored_image[60, 12] = 1
    expected_yx = np.argwhere(image_io.apply_exif_orientation(stored_image, orientation)) + 0.5
    assert_array_equal(sample.extra_fields["points"], expected_yx if axis_order == "yx" else expected_yx[:, ::-1])


@pytest.mark.parametrize("strength", ["light", "strong"])
def test_loader_and_scale_jitter_use_the_size_divisibility(strength):
    augment = Augment(ResizeConfig(mode="stretch", size=112, scales=(0.7, 1.3), size_divisibility=14), strength)
    batches = list(Loader([(np.zeros((200, 200, 3), np.uint8), [], [])] * 24, 2, transform=augment))
    assert {side % 14 for batch in batches for side in batch.images.shape[2:]} == {0}
    sides = {int(batch.sizes.max()) for batch in batches}
    assert len(sides) > 2 and (strength == "strong" or sides <= set(range(84, 141, 14)))
