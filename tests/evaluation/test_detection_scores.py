import contextlib
import io
import json

import numpy as np
import pytest
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support.files import make_coco_document, make_voc_xml, write_file, write_noise_image

import tercel
from tercel.errors import DataError

METRIC_NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


def score_results(tmp_path, ground_truth, results):
    return tercel.score(
        write_file(tmp_path / "results.json", results), write_file(tmp_path / "ground_truth.json", ground_truth)
    )


def make_perfect_results(ground_truth):
    return [
        {key: annotation[key] for key in ("image_id", "category_id", "bbox")} | {"score": 0.9}
        for annotation in ground_truth["annotations"]
    ]


@pytest.mark.parametrize(("output_type", "iou_type"), [("box", "bbox"), ("mask", "segm")])
def test_scores_equal_the_published_reference(shared_data, output_type, iou_type):
    directory = shared_data / "coco_eval"
    scores = tercel.score(
        directory / f"instances_val2014_fake{iou_type}100_results.json", directory / "instances_val2014_100.json"
    )
    expected = json.loads((directory / "reference_metrics.json").read_text())[iou_type]
    assert {key: scores[output_type][key] for key in METRIC_NAMES} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_random_results_score_as_in_pycocotools(tmp_path, seed):
    rng = np.random.default_rng(seed)
    image_ids = rng.permutation(50)[:6].tolist()

    def make_geometry(box):
        x, y, width, height = box
        return {"bbox": box, "segmentation": [[x, y, x + width, y, x + width / 2, y + height]]}

    annotations, results = [], []
    for _ in range(60):
        box = rng.uniform(3, 150, 4).round(2)
        id_fields = {"image_id": int(rng.choice(image_ids)), "category_id": int(rng.choice([2, 7, 9]))}
        annotations.append(
            id_fields | make_geometry(box.tolist()) | {"iscrowd": int(rng.random() < 0.1), "area": box[2] * box[3] / 2}
        )
        for _ in range(rng.integers(3)):
            geometry = make_geometry((box * rng.uniform(0.9, 1.1, 4)).tolist())
            mask = rle.merge(rle.frPyObjects(geometry["segmentation"], 250, 250))
            results.append(
                id_fields
                | geometry
                | {"score": round(rng.random(), 1), "segmentation": mask | {"counts": mask["counts"].decode()}}
            )
    images = [{"id": item_id, "file_name": f"{item_id}.jpg", "height": 250, "width": 250} for item_id in image_ids]
    scores = score_results(
        tmp_path,
        make_coco_document(
            annotations, images, [{"id": item_id, "name": f"c{item_id}"} for item_id in (9, 2, 7, 4)], info={}
        ),
        results,
    )
    for output_type, iou_type in (("box", "bbox"), ("mask", "segm")):
        with contextlib.redirect_stdout(io.StringIO()):
            ground_truth = COCO(tmp_path / "ground_truth.json")
            evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(tmp_path / "results.json")), iou_type)
            evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        assert [
            -1 if scores[output_type][key] is None else scores[output_type][key] for key in METRIC_NAMES
        ] == pytest.approx(evaluation.stats, abs=1e-9)
        assert scores[output_type]["per_class"]["c4"] is None


@pytest.mark.parametrize("annotation_ids", [(0, 1), (5, 5)])
def test_zero_or_repeated_annotation_ids_are_scored(tmp_path, annotation_ids):
    ground_truth = make_coco_document(
        [{"id": annotation_id, "bbox": [30 * index, 5, 20, 20]} for index, annotation_id in enumerate(annotation_ids)]
    )
    assert score_results(tmp_path, ground_truth, make_perfect_results(ground_truth))["box"]["AP"] == pytest.approx(1)


def test_detection_limit_scales_with_the_maximum_object_count(tmp_path):
    ground_truth = make_coco_document([{"bbox": [index % 20 * 5, index // 20 * 5, 4, 4]} for index in range(150)])
    assert score_results(tmp_path, ground_truth, make_perfect_results(ground_truth))["box"]["AP"] == pytest.approx(1)


def test_false_positives_do_not_displace_true_positives_in_a_crowded_image(tmp_path):
    ground_truth = make_coco_document([{"bbox": [index % 20 * 5, index // 20 * 5, 4, 4]} for index in range(150)])
    false_positives = [
        {"image_id": 1, "category_id": 1, "bbox": [index, 45, 4, 4], "score": 0.95} for index in range(50)
    ]
    box_scores = score_results(tmp_path, ground_truth, false_positives + make_perfect_results(ground_truth))["box"]
    assert (box_scores["AP"], box_scores["AR100"]) == pytest.approx((150 / 200, 1))


def test_empty_results_score_zero(tmp_path):
    scores = score_results(
        tmp_path, make_coco_document([{"bbox": [0, 0, 9, 9], "segmentation": [[0, 0, 9, 0, 9, 9]]}]), []
    )
    assert (scores["box"]["AP"], scores["mask"]["AP"], scores["voc"]["AP2012"], scores["box"]["APl"]) == (0, 0, 0, None)


def test_detections_inside_a_crowd_are_ignored(tmp_path):
    ground_truth = make_coco_document([{"bbox": [0, 0, 20, 20]}, {"bbox": [40, 0, 60, 50], "iscrowd": 1}])
    crowd_results = [
        {"image_id": 1, "category_id": 1, "bbox": [45 + index, 5, 10, 10], "score": 0.99} for index in range(5)
    ]
    assert score_results(tmp_path, ground_truth, make_perfect_results(ground_truth)[:1] + crowd_results)["box"][
        "AP"
    ] == pytest.approx(1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"image_id": 99}, "absent from.*: 99"),
        ({"category_id": 5}, "No category"),
        ({"bbox": [1, 2]}, "result 1 requires a bbox"),
    ],
)
def test_results_that_do_not_match_the_ground_truth_are_rejected(tmp_path, overrides, message):
    ground_truth = make_coco_document([{"bbox": [0, 0, 20, 20]}])
    with pytest.raises(DataError, match=message) as error:
        score_results(tmp_path, ground_truth, [make_perfect_results(ground_truth)[0] | overrides])
    assert (error.value.parameter, error.value.value) == ("predictions", tmp_path / "results.json")


def compute_devkit_ap(objects, detections):
    """Return the VOC devkit's (AP2007, AP2012).

    `objects` contains (image_id, box, is_difficult) tuples, and `detections` contains (score, image_id, box) tuples.
    """

    def compute_iou(first_box, second_box):
        intersection = max(min(first_box[2], second_box[2]) - max(first_box[0], second_box[0]), 0) * max(
            min(first_box[3], second_box[3]) - max(first_box[1], second_box[1]), 0
        )
        return intersection / (
            (first_box[2] - first_box[0]) * (first_box[3] - first_box[1])
            + (second_box[2] - second_box[0]) * (second_box[3] - second_box[1])
            - intersection
        )

    matched_indices, is_true_positive = set(), []
    for _, image_id, box in sorted(detections, reverse=True):
        max_iou, negated_index = max(
            (
                (compute_iou(box, gt_box), -index)
                for index, (gt_image_id, gt_box, _) in enumerate(objects)
                if gt_image_id == image_id
            ),
            default=(0, 0),
        )
        if max_iou < 0.5 or not objects[-negated_index][2]:
            is_true_positive.append(max_iou >= 0.5 and negated_index not in matched_indices)
            matched_indices |= {negated_index} if max_iou >= 0.5 else set()
    true_positive_counts = np.cumsum(is_true_positive)
    recall, precision = (
        true_positive_counts / sum(not is_difficult for *_, is_difficult in objects),
        true_positive_counts / np.arange(1, len(is_true_positive) + 1),
    )
    ap2007 = np.mean([precision[recall >= level / 10].max(initial=0) for level in range(11)])
    return ap2007, sum(step * precision[index:].max() for index, step in enumerate(np.diff(recall, prepend=0)))


@pytest.mark.parametrize("seed", range(5))
def test_voc_ap_matches_the_devkit(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def make_box():
        return [*rng.integers(0, 4, 2).tolist(), *rng.integers(5, 12, 2).tolist()]

    objects = [(int(rng.integers(4)), make_box(), rng.random() < 0.2) for _ in range(14)]
    detections = [(rng.random(), int(rng.integers(4)), make_box()) for _ in range(30)]
    for image_id in range(4):
        write_noise_image(tmp_path / f"set/{image_id}.jpg")
        voc_objects = [
            ("cat", box, f"<difficult>{int(is_difficult)}</difficult>")
            for gt_image_id, box, is_difficult in objects
            if gt_image_id == image_id
        ]
        write_file(tmp_path / f"set/{image_id}.xml", make_voc_xml(voc_objects))
    results = [
        {"image_id": image_id, "category_id": 1, "score": score, "bbox": [x, y, x2 - x, y2 - y]}
        for score, image_id, (x, y, x2, y2) in detections
    ]
    scores = tercel.score(write_file(tmp_path / "results.json", results), tmp_path / "set")["voc"]
    assert (scores["AP2007"], scores["AP2012"]) == pytest.approx(compute_devkit_ap(objects, detections))


def test_difficult_objects_are_ignored_in_coco_ap(tmp_path):
    write_noise_image(tmp_path / "set/1.jpg")
    difficult_objects = [("cat", [30 * index, 0, 30 * index + 20, 20], "<difficult>1</difficult>") for index in (1, 2)]
    write_file(tmp_path / "set/1.xml", make_voc_xml([("cat", [0, 0, 20, 20]), *difficult_objects]))
    results = [
        {"image_id": 1, "category_id": 1, "score": 0.5 + index / 10, "bbox": [30 * index, 0, 20, 20]}
        for index in (0, 1)
    ]
    assert tercel.score(write_file(tmp_path / "results.json", results), tmp_path / "set")["box"]["AP"] == pytest.approx(
        1
    )
