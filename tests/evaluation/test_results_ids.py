"""Results files whose split, image ids or category ids differ from the default interpretation."""

import numpy as np
import pytest
from support.files import make_coco_document, write_file, write_noise_image

import tercel
from tercel.errors import DataError

CLASS_NAMES = ["emu", "cat", "dog", "bat"]


def make_ground_truth(seed, image_ids=range(8), category_ids=(1, 2, 3, 4), prefix=""):
    """Return a COCO document with four objects per image, whose numeric file names descend as the ids ascend."""
    rng = np.random.default_rng(seed)
    images = [
        {"id": image_id, "file_name": f"{prefix}{900 - index}.jpg", "height": 50, "width": 100}
        for index, image_id in enumerate(image_ids)
    ]
    annotations = [
        {"image_id": image_id, "category_id": int(rng.choice(category_ids))}
        | {"bbox": [25 * column + int(rng.integers(15)), int(rng.integers(40)), 8, 8]}
        for image_id in image_ids
        for column in range(4)
    ]
    return make_coco_document(
        annotations, images, [{"id": id, "name": name} for id, name in zip(category_ids, CLASS_NAMES, strict=True)]
    )


def make_results(ground_truth, get_image_id=int, get_category_id=int):
    """Return one jittered detection per annotation of `ground_truth`. Every seventh has an arbitrary category id."""
    rng, category_ids = np.random.default_rng(0), [category["id"] for category in ground_truth["categories"]]
    return [
        {
            "image_id": get_image_id(annotation["image_id"]),
            "category_id": get_category_id(annotation["category_id"] if index % 7 else category_ids[index % 4]),
            "bbox": (annotation["bbox"] + rng.uniform(-0.7, 0.7, 4)).tolist(),
            "score": rng.random(),
        }
        for index, annotation in enumerate(ground_truth["annotations"])
    ]


@pytest.fixture
def score_boxes(tmp_path):
    def score_results(results, ground_truth, **options):
        gt_path = write_file(tmp_path / "gt.json", ground_truth) if isinstance(ground_truth, dict) else ground_truth
        return tercel.score(write_file(tmp_path / "results.json", results), gt_path, **options)["box"]

    return score_results


@pytest.mark.parametrize(
    ("category_ids", "written_ids"),
    [
        ((0, 1, 2, 3), (1, 2, 3, 4)),
        ((1, 2, 3, 4), (0, 1, 2, 3)),
        ((1, 2, 5, 9), (0, 1, 2, 3)),
        ((1, 2, 5, 9), (1, 2, 3, 4)),
        ((0, 1, 2, 3), (3, 1, 2, 0)),
        ((0, 1, 2, 3), [name.title() for name in CLASS_NAMES]),
    ],
)
def test_category_numbering_is_inferred(score_boxes, category_ids, written_ids):
    ground_truth = make_ground_truth(0, range(20), category_ids)
    expected = score_boxes(make_results(ground_truth), ground_truth, infer_ids=False)
    results = make_results(ground_truth, get_category_id=dict(zip(category_ids, written_ids, strict=True)).get)
    assert score_boxes(results, ground_truth) == expected and expected["AP50"] > 0.6


def test_category_offset_is_inferred_although_every_id_is_valid(score_boxes):
    ground_truth = make_ground_truth(0)
    results = [result for result in make_results(ground_truth) if result["category_id"] < 4]
    shifted_results = [result | {"category_id": result["category_id"] + 1} for result in results]
    assert score_boxes(shifted_results, ground_truth) == score_boxes(results, ground_truth)
    assert score_boxes(shifted_results, ground_truth, infer_ids=False)["AP"] < 0.1


@pytest.mark.parametrize(
    "get_image_id",
    [
        lambda id: id + 1,
        lambda id: id - 1,
        lambda id: id - 10,
        lambda id: 18 - id,
        lambda id: 910 - id,
        lambda id: f"{910 - id}.jpg",
    ],
)
def test_image_numbering_is_inferred(score_boxes, get_image_id):
    ground_truth = make_ground_truth(0, range(10, 18))
    expected = score_boxes(make_results(ground_truth)[4:-4], ground_truth, infer_ids=False)
    assert score_boxes(make_results(ground_truth, get_image_id)[4:-4], ground_truth) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"get_category_id": {1: 2, 2: 4, 3: 1, 4: 3}.get}, "numbers its classes differently.*2 matches 'emu'"),
        ({"get_image_id": [3, 6, 5, 1, 7, 0, 4, 2].__getitem__}, "images differently.*900.jpg match 895.jpg"),
    ],
)
def test_an_arbitrary_permutation_is_rejected_with_its_flag(score_boxes, options, message):
    ground_truth = make_ground_truth(0)
    with pytest.raises(DataError, match=f"{message}.*--no-infer-ids"):
        score_boxes(make_results(ground_truth, **options), ground_truth)
    assert score_boxes(make_results(ground_truth, **options), ground_truth, infer_ids=False)["AP"] < 0.1


@pytest.mark.parametrize("seed", range(20))
def test_ids_of_an_inaccurate_model_are_not_reinterpreted(score_boxes, seed):
    rng, ground_truth = np.random.default_rng(seed), make_ground_truth(seed)
    results = make_results(
        make_ground_truth(seed + 100) if seed % 2 else ground_truth, get_category_id=lambda _: int(rng.integers(1, 5))
    )
    assert score_boxes(results, ground_truth) == score_boxes(results, ground_truth, infer_ids=False)


@pytest.fixture
def splits(tmp_path):
    ground_truths = {
        "train": make_ground_truth(1, range(12)),
        "val": make_ground_truth(2),
        "test": make_ground_truth(3),
    }
    for name, ground_truth in ground_truths.items():
        write_file(tmp_path / f"data/{name}/_annotations.coco.json", ground_truth)
        for image in ground_truth["images"]:
            write_noise_image(tmp_path / f"data/{name}/{image['file_name']}")
    return ground_truths


@pytest.mark.parametrize("split", ["train", "val", "test"])
@pytest.mark.parametrize("has_file_names", [True, False])
def test_boxes_select_between_splits_with_equal_file_names(score_boxes, splits, tmp_path, split, has_file_names):
    results = make_results(splits[split])
    expected = score_boxes(results, splits[split])
    results = [item | {"file_name": f"{900 - item['image_id']}.jpg"} for item in results] if has_file_names else results
    assert score_boxes(results, tmp_path / "data") == expected


def test_ambiguous_split_requires_the_split_flag_or_a_directory_name(score_boxes, splits, tmp_path, capsys):
    results = [{"image_id": 0, "category_id": 1, "bbox": [0, 0, 90, 40], "score": 1}]
    with pytest.raises(DataError, match=r"several splits.*\(val, test\).*--split"):
        score_boxes(results, tmp_path / "data")
    assert score_boxes(results, tmp_path / "data", split="test")["AP"] == 0
    score_boxes([results[0] | {"file_name": "test/900.jpg"}], tmp_path / "data")
    assert "Scoring the test split" in capsys.readouterr().err
