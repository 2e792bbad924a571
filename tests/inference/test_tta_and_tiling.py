from dataclasses import dataclass, replace

import numpy as np
import pytest
from support.blobs import SCORE, create_blob_model, get_expected_rows, make_scene, to_sorted_rows

import tercel
from tercel import Prediction
from tercel.errors import ConfigError
from tercel.inference.config import InferenceConfig
from tercel.inference.tiling import compute_tile_windows, merge_tile_instances
from tercel.inference.tta import average_instances
from tercel.models.outputs import ModelOutput
from tercel.structures.fields import FIELD_TYPES, FieldType


def compute_mask_iou(prediction, image):
    class_masks = np.stack([prediction.masks[prediction.labels == label].any(0) for label in range(3)], 2)
    return (class_masks & (image > 0)).sum() / (class_masks | (image > 0)).sum()


def make_prediction(*rows):
    """Return a prediction with one instance per [x1, y1, x2, y2, score, label] row."""
    values = np.array(rows, np.float32)
    return Prediction(
        size=(99, 175), classes="ab", boxes=values[:, :4], scores=values[:, 4], labels=values[:, 5].astype(int)
    )


@dataclass(frozen=True)
class Points(FieldType):
    def transform(self, values, transform):
        return transform.apply(values)


@pytest.fixture
def center_field(monkeypatch):
    """Register `centers`, a per-instance field of xy points."""
    monkeypatch.setitem(FIELD_TYPES, "centers", Points(np.float32, (2,)))


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_image_with_the_minimum_overlap(seed):
    rng = np.random.default_rng(seed)
    size, (height, width), overlap = rng.integers(1, 700, 2), rng.integers(32, 300, 2), rng.uniform(0.05, 0.75)
    windows = compute_tile_windows(tuple(size), InferenceConfig(slice_size=f"{width}x{height}").tile_size, overlap)
    assert windows[0, 0, :2].tolist() == [0, 0] and windows[-1, -1, 2:].tolist() == size[::-1].tolist()
    assert (windows[..., 2:] - windows[..., :2] == np.minimum((width, height), size[::-1])).all()
    assert (windows[0, :-1, 2] - windows[0, 1:, 0] >= overlap * width - 1).all()
    assert (windows[:-1, 0, 3] - windows[1:, 0, 1] >= overlap * height - 1).all()


@pytest.mark.parametrize(("cell_size", "slice_size"), [(40, 200), (64, 128), (64, "150x100"), (200, 96), (64, 1000)])
@pytest.mark.parametrize("seed", range(3))
def test_tiling_detects_each_instance_once_even_if_larger_than_a_tile(seed, cell_size, slice_size):
    image = make_scene(seed, (420, 610), cell_size)
    prediction = create_blob_model("instance").predict(image, slice_size=slice_size)
    assert to_sorted_rows(prediction.labels, prediction.boxes) == get_expected_rows(image)
    assert prediction.scores == pytest.approx(SCORE) and compute_mask_iou(prediction, image) > 0.93


@pytest.mark.parametrize("settings", [{"slice_size": 100}, {"slice_size": "64x90", "overlap": 0.6, "flip": True}])
def test_tiled_label_maps_are_exact_at_tile_borders(settings):
    image = make_scene(0, (201, 333))
    assert np.array_equal(create_blob_model("semantic").predict(image, **settings).label_map, image.argmax(2))


@pytest.mark.parametrize("task", ["detection", "instance"])
def test_tiling_and_tta_return_no_instances_for_an_empty_image(task):
    prediction = create_blob_model(task).predict(np.zeros((200, 300, 3), np.uint8), slice_size=128, flip=True)
    assert prediction.boxes.shape == (0, 4) and prediction.rles() == []
    assert (prediction.masks is None) == (task == "detection")


def test_flipped_and_scaled_views_produce_matching_boxes_and_masks():
    image = make_scene(0, (128, 192), 64)
    image[:, 20:30] = image[40:, 100:104] = 0  # makes the masks asymmetric
    prediction = create_blob_model("instance").predict(image, flip=True, scales=(1, 2))
    assert to_sorted_rows(prediction.labels, prediction.boxes) == get_expected_rows(image)
    assert prediction.scores == pytest.approx(SCORE) and compute_mask_iou(prediction, image) > 0.93


def test_low_scoring_fragment_does_not_extend_a_high_scoring_box():
    tiles = make_prediction([60, 10, 95, 50, 0.9, 0]), make_prediction([0, 10, 60, 50, 0.02, 0])
    prediction = merge_tile_instances(tiles[0], tiles, compute_tile_windows((99, 175), (100, 100), 0.25))
    assert prediction.boxes == pytest.approx(np.array([[60, 10, 95, 50]]), abs=1)


def test_tta_weights_boxes_by_score_and_averages_scores():
    views = make_prediction([0, 0, 40, 40, 0.9, 0], [0, 0, 40, 40, 0.8, 1]), make_prediction([4, 0, 44, 40, 0.3, 0])
    prediction = average_instances(views[0], [view.instances for view in views])
    assert prediction.to_numpy() == pytest.approx(np.array([[1, 0, 41, 40, 0.6, 0], [0, 0, 40, 40, 0.4, 1]]))


def test_extra_fields_are_copied_from_the_highest_scoring_detection(center_field):
    views = [
        replace(make_prediction([0, 0, 40, 40, score, 0]), extra_fields={"centers": np.full((1, 2), score)})
        for score in (0.3, 0.9, 0.5)
    ]
    prediction = average_instances(views[0], [view.instances for view in views])
    assert prediction.extra_fields["centers"].tolist() == [[0.9, 0.9]]


@pytest.mark.parametrize("settings", [{"flip": True}, {"slice_size": 128, "overlap": 0.5, "flip": True}])
def test_extra_fields_are_flipped_and_offset_with_their_boxes(center_field, monkeypatch, settings):
    model = create_blob_model("detection")
    run_network = model.predictor.run_network

    def run_with_centers(samples, threshold, limit):
        instances = run_network(samples, threshold, limit).instances
        is_flipped = len(model.predictor.batch_sizes) % 2 == 0  # the flipped view gets the higher score
        centers = (instances["boxes"][..., :2] + instances["boxes"][..., 2:]) / 2
        return ModelOutput(instances | {"centers": centers, "scores": instances["scores"] * (1.1 if is_flipped else 1)})

    monkeypatch.setattr(model.predictor, "run_network", run_with_centers)
    prediction = model.predict(make_scene(0, (128, 256)), **settings)
    assert len(prediction) == 32
    assert prediction.extra_fields["centers"] == pytest.approx(prediction.boxes.reshape(-1, 2, 2).mean(1), abs=1e-3)


@pytest.mark.parametrize("family", ["fasterrcnn", "maskrcnn", "ppyoloe", "deeplabv3"])
def test_every_family_supports_tiling_with_tta(family):
    model = tercel.Model(tercel.create_model(f"{family}-tiny", 3, image_size=64), precision="fp32")
    prediction = model.predict(make_scene(0, (64, 100)), 0, slice_size=64, flip=True, scales=(0.8, 1.3))
    assert prediction.size == (64, 100) and (len(prediction) or prediction.label_map.shape == (64, 100))
    assert (prediction.boxes >= 0).all() and (prediction.boxes <= (100, 64, 100, 64)).all()
    assert (np.diff(prediction.scores) <= 0).all()


@pytest.mark.parametrize(
    "settings",
    [{"slice_size": 8}, {"slice_size": "big"}, {"overlap": 1}, {"scales": (9,)}, {"scales": 2}, {"flipp": 1}],
)
def test_invalid_setting_raises_an_error_that_names_it(settings):
    with pytest.raises(ConfigError, match=next(iter(settings)).replace("_", "-")):
        create_blob_model("detection").predict(make_scene(0), **settings)
