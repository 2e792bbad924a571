"""Compare sparse IoU and matching with dense references, and scores of crowded images with pycocotools."""

import contextlib
import io

import numpy as np
import pytest
from pycocotools import mask as reference_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support.files import make_coco_document, write_file

import tercel
from tercel.evaluation import overlaps
from tercel.evaluation.coco import xyxy_to_xywh
from tercel.evaluation.overlaps import Regions, find_overlaps, match_greedily


def make_boxes(rng, box_count, max_coordinate):
    """Return `box_count` integer xyxy boxes, some empty or large, with edges equal to other edges and tree pivots."""
    corners = rng.integers(0, max_coordinate, (box_count, 2))
    sizes = rng.integers(0, 12, (box_count, 2)) * rng.choice([1, 1, 1, 2, 20], (box_count, 2))
    return np.concatenate([corners, corners + sizes], 1).astype(float)


def encode_triangle(box, image_size):
    x1, y1, x2, y2 = box
    rle = reference_masks.frPyObjects([[x1, y1, x2, y1, x1, y2]], image_size, image_size)[0]
    return rle | {"counts": rle["counts"].decode()}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("iou_type", ["box", "mask"])
def test_overlaps_equal_the_dense_iou_matrix(seed, iou_type, monkeypatch):
    monkeypatch.setattr(overlaps, "_CHUNK_PAIR_COUNT", 500)
    rng = np.random.default_rng(seed)
    counts, max_corner = [(0, 5), (5, 0), (600, 400), (300, 500)][min(seed, 2 + seed % 2)], (4, 60, 200)[seed % 3]
    boxes, groups = (
        [make_boxes(rng, count, max_corner) for count in counts],
        [rng.integers(0, 2, count) for count in counts],
    )
    is_crowd, min_iou = rng.random(counts[1]) < 0.2, rng.choice([0.1, 0.5, 0.9])
    if iou_type == "box":
        regions, shapes = map(Regions.from_boxes, groups, boxes), map(xyxy_to_xywh, boxes)
    else:
        shapes = [[encode_triangle(box, 256) for box in box_set.tolist()] for box_set in boxes]
        regions = map(Regions.from_masks, groups, shapes)
    expected = np.reshape(reference_masks.iou(*shapes, is_crowd.astype(np.uint8)), counts)
    expected = expected * (expected >= min_iou) * (groups[0][:, None] == groups[1])
    rows, columns, ious = find_overlaps(*regions, min_iou, is_crowd)
    actual = np.zeros(counts)
    np.add.at(actual, (rows, columns), ious)
    np.testing.assert_array_equal(actual, expected)


def test_compared_pairs_grow_linearly_despite_an_outlier_and_large_detections(monkeypatch):
    iterate_leaf_pairs, pair_counts = overlaps._iterate_leaf_pairs, []

    def count_pairs(detection_boxes, object_boxes, origins):
        pair_counts[-1] += object_boxes.count_per_cell(len(origins))[detection_boxes.cells].sum()
        return iterate_leaf_pairs(detection_boxes, object_boxes, origins)

    monkeypatch.setattr(overlaps, "_iterate_leaf_pairs", count_pairs)
    for box_count in (300, 3000):
        corners = np.random.default_rng(0).uniform(0, 20 * box_count**0.5, (box_count, 2))
        boxes, groups = np.concatenate([corners, corners + 10], 1), np.zeros(box_count, int)
        detections = boxes + np.outer(np.arange(box_count) % 2, [-900, -900, 900, 900])
        boxes[0] += 1e7
        pair_counts.append(0)
        find_overlaps(Regions.from_boxes(groups, detections), Regions.from_boxes(groups, boxes), 0.1)
    assert pair_counts[1] < 15 * pair_counts[0]


@pytest.mark.parametrize("seed", range(10))
def test_greedy_matching_equals_the_sequential_loop(seed):
    rng = np.random.default_rng(seed)
    rows, columns, is_crowd = rng.permutation(40).repeat(3), rng.integers(0, 30, 120), rng.random(30) < 0.1
    expected = np.full(41, -1)
    for row, column in zip(rows, columns, strict=True):
        if expected[row] < 0 and (is_crowd[column] or column not in expected):
            expected[row] = column
    np.testing.assert_array_equal(match_greedily(rows, columns, is_crowd, 41), expected)


@pytest.mark.parametrize("has_boxes", [True, False])
def test_a_crowded_image_scores_as_in_pycocotools(tmp_path, has_boxes):
    rng = np.random.default_rng(0)
    boxes = make_boxes(rng, 130, 60) + np.array([0, 0, 4, 4])

    def make_annotation(box):
        return {"image_id": 1, "category_id": 1, "bbox": xyxy_to_xywh(box[None])[0].tolist()} | {
            "segmentation": encode_triangle(box.tolist(), 320)
        }

    annotations = [
        make_annotation(box) | {"iscrowd": int(rng.random() < 0.03), "area": rng.choice([9.0, 32**2, 2000, 96**2, 1e4])}
        for box in boxes
    ]
    detections = np.tile(boxes, (3, 1)) + rng.integers(0, 2, (390, 4))
    results = [make_annotation(box) | {"score": round(rng.random(), 1)} for box in detections]
    results = [{key: value for key, value in item.items() if has_boxes or key != "bbox"} for item in results]
    images = [{"id": 1, "file_name": "1.jpg", "height": 320, "width": 320}]
    gt_path = write_file(tmp_path / "gt.json", make_coco_document(annotations, images, info={}))
    scores = tercel.score(write_file(tmp_path / "results.json", results), gt_path)
    for key, iou_type in [("box", "bbox")] * has_boxes + [("mask", "segm")]:
        with contextlib.redirect_stdout(io.StringIO()):
            ground_truth = COCO(gt_path)
            evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), iou_type)
            evaluation.params.maxDets = [1, 10, 260]
            evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        expected = [evaluation.eval["precision"][..., 0, -1].mean(), *evaluation.stats[1:]]
        assert list(scores[key].values())[:12] == pytest.approx(expected, abs=1e-9)
