"""Directory layouts in which the role of a file is ambiguous."""

from unittest.mock import Mock

import numpy as np
import pytest
from support.files import (
    IMAGE_SIZE,
    format_diagnostics,
    get_labeled_boxes,
    make_coco_document,
    make_voc_xml,
    write_file,
    write_image,
    write_noise_image,
)

from tercel import Dataset, TercelError
from tercel.data.files import file_index

IMAGE = object()
YOLO_ROW, CAT = "0 0.2 0.2 0.2 0.2\n", ("cat", [10, 5, 30, 15])
XML, COCO = make_voc_xml([CAT]), make_coco_document([{"bbox": [10, 5, 20, 10]}])
YOLO = {"images/a.jpg": IMAGE, "labels/a.txt": YOLO_ROW, "classes.txt": "cat"}
REGION = {"x": 10, "y": 10, "width": 20, "height": 20, "original_width": 100, "original_height": 50}
ROTATION_XML = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"


def write_and_open_dataset(root, files, **settings):
    for name, content in files.items():
        if content is IMAGE:
            write_noise_image(root / name)
        else:
            (write_image if isinstance(content, np.ndarray) else write_file)(root / name, content)
    return Dataset.open(root, **settings)


def make_stripe_mask(*values, dtype=np.uint8):
    mask = np.zeros((*IMAGE_SIZE, *np.shape(values[0])), dtype)
    for index, value in enumerate(values):
        mask[10:30, 20 * index : 20 * index + 10] = value
    return mask


SINGLE_INSTANCE_LAYOUTS = {
    "Label Studio's notes": YOLO | {"notes.json": {"categories": [{"id": 0, "name": "cat"}], "info": {}}},
    "Label Studio's upload prefix": {"images/a.jpg": IMAGE, "labels/0a1b2c3d-a.txt": YOLO_ROW, "classes.txt": "cat"},
    "Label Studio on Windows": {
        "x/a.jpg": IMAGE,
        "e.json": [{"image": "/data/local-files/?d=me%5Cx%5Ca.jpg", "label": [REGION | {"labels": ["cat"]}]}],
    },
    "separate shape and label fields in two annotations": {
        "a.jpg": IMAGE,
        "e.json": [
            {
                "image": "a.jpg",
                "id": 1,
                "annotation_id": annotation_id,
                "box": [REGION],
                "label": [REGION | {"labels": ["cat"]}],
            }
            for annotation_id in (1, 2)
        ],
    },
    "a label file named like a split list": {
        "images/val_01.jpg": IMAGE,
        "labels/val_01.txt": YOLO_ROW,
        "classes.txt": "cat",
    },
    "CR line endings and decimal commas": YOLO | {"labels/a.txt": "\r0\t0,2\t0,2\t0,2\t0,2\r"},
    "keypoints": YOLO
    | {"labels/a.txt": YOLO_ROW.strip() + " .1 .1 2 .3 .3 2", "data.yaml": "names: [cat]\nkpt_shape: [2, 3]"},
    "Darknet's names": {"a.jpg": IMAGE, "a.txt": YOLO_ROW, "custom.names": "cat"},
    "a description that equals a LabelMe key": {"a.jpg": IMAGE, "a.json": COCO | {"info": {"description": "shapes"}}},
    "a wrapper directory with a split word": {"crash_test/a.jpg": IMAGE, "crash_test/result.json": COCO},
    "a README next to the wrapper directory": {"crash_test/a.jpg": IMAGE, "crash_test/a.xml": XML, "README": ""},
    "CVAT's rotation in COCO": {
        "a.jpg": IMAGE,
        "a.json": make_coco_document([{"bbox": [15, 0, 10, 20], "attributes": {"rotation": 90.0}}]),
    },
    "CVAT's rotation in VOC": {"a.jpg": IMAGE, "a.xml": make_voc_xml([("cat", [15, 0, 25, 20], ROTATION_XML)])},
    "integers stored as floats": {
        "a.jpg": IMAGE,
        "a.json": make_coco_document([{"bbox": [10, 5, 20, 10], "image_id": 1.0, "category_id": 1.0, "iscrowd": 0.0}]),
    },
    "invisible characters": {"a.jpg": IMAGE, "a.xml": make_voc_xml([(" cat\xa0", CAT[1])])},
}


@pytest.mark.parametrize("layout_name", SINGLE_INSTANCE_LAYOUTS)
def test_layout_yields_one_instance(tmp_path, layout_name):
    dataset = write_and_open_dataset(tmp_path, SINGLE_INSTANCE_LAYOUTS[layout_name])
    assert (list(dataset), len(dataset["train"]), get_labeled_boxes(dataset)) == (["train"], 1, [CAT])


def test_class_names_are_strings_and_similar_names_are_reported(tmp_path):
    dataset = write_and_open_dataset(tmp_path, YOLO | {"data.yaml": "names: [no, off, 010, é, e\u0301, No]"})
    assert dataset.classes == ["no", "off", "010", "é", "No"]
    assert "near-identical names, which were not merged (2)" in format_diagnostics(dataset)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"test.txt": "images/val/d.jpg"}, {"train": "ab", "val": "c", "test": "d"}),
        ({"train.txt": "images/train/a.jpg"}, {"train": "a", "val": "cd"}),
        (
            {"obj.data": "train = data/one.txt\nvalid = data/test.txt", "one.txt": "c.jpg", "test.txt": "a.jpg"},
            {"train": "c", "val": "a"},
        ),
        (
            {
                "data.yaml": "train: images/train\nval: images/val\nnames: [cat]",
                "old/images/train/e.jpg": IMAGE,
                "old/labels/train/e.txt": YOLO_ROW,
            },
            {"train": "ab", "val": "cd"},
        ),
        ({"images/train/empty/e.jpg": IMAGE}, {"train": "abe", "val": "cd"}),
    ],
)
def test_splits_are_combined_from_several_sources(tmp_path, files, expected):
    for name in ("train/a", "train/b", "val/c", "val/d"):
        files = files | {f"images/{name}.jpg": IMAGE, f"labels/{name}.txt": YOLO_ROW}
    data = write_and_open_dataset(tmp_path, files)
    assert {name: "".join(record.name[-5] for record in split.records) for name, split in data.items()} == expected


def test_unlabeled_validation_images_are_reported(tmp_path):
    assert "no labels were omitted (1): val" in format_diagnostics(
        write_and_open_dataset(tmp_path, {"train/a.jpg": IMAGE, "train/a.xml": XML, "val/b.jpg": IMAGE})
    )


@pytest.mark.parametrize(("suffix", "content"), [("xml", XML), ("png", make_stripe_mask(255))], ids=["voc", "masks"])
def test_orphaned_label_is_not_paired_with_another_sequence(tmp_path, suffix, content):
    files = {f"{sequence}/images/5.jpg": IMAGE for sequence in "AB"} | {
        f"{sequence}/labels/5.{suffix}": content for sequence in "AB"
    }
    with pytest.raises(TercelError, match=rf"A/labels/0\.{suffix} names the image 0"):
        write_and_open_dataset(tmp_path, files | {f"A/labels/0.{suffix}": content, "B/images/0.jpg": IMAGE})


def test_missing_image_does_not_resolve_to_its_mask(tmp_path):
    with pytest.raises(TercelError, match=r"names the image a\.jpg"):
        write_and_open_dataset(
            tmp_path, {"images/b.jpg": IMAGE, "masks/a.png": make_stripe_mask(255), "result.json": COCO}, format="coco"
        )


SCAN = make_stripe_mask(1) * np.random.default_rng(0).integers(1, 200, IMAGE_SIZE, np.uint8)


@pytest.mark.parametrize(
    ("image", "mask", "pixels"),
    [
        ("scans/{}.png", "targets/{}.png", make_stripe_mask((255, 0, 0))),
        ("scans/{}.png", "targets/{}.png", make_stripe_mask(255)),
        ("images/{}.png", "mask_images/{}.png", make_stripe_mask(255)),
        ("images/{}_L.png", "masks/{}_L_mask.png", make_stripe_mask(255)),
        ("images/image_{}.png", "labels/label_{}.png", make_stripe_mask(255)),
        ("Salient Object/images/{}.png", "Salient Object/instrument_masks/{}.png", make_stripe_mask(255)),
    ],
    ids=range(6),
)
def test_dark_images_are_not_classified_as_masks(tmp_path, image, mask, pixels):
    sample = write_and_open_dataset(tmp_path, {image.format(1): SCAN, mask.format(1): pixels, "README": ""})["train"][0]
    assert np.array_equal(sample.image[..., 0], SCAN) and np.array_equal(sample.label_map, make_stripe_mask(1))


@pytest.mark.parametrize(
    ("file_name", "content", "mask_pixels"),
    [
        ("classes.txt", "background\ncat\ndog", make_stripe_mask(1, 2)),
        ("classes.txt", "1 cat\n2 dog", make_stripe_mask(1, 2)),
        ("labelmap.txt", "background\ncat\ndog", make_stripe_mask(1, 2)),
        (
            "labelmap.txt",
            'background:0;0;0::\n"cat:9","0.0","0::"\ndog:0\t0\t9::',
            make_stripe_mask((9, 0, 0), (0, 0, 9)),
        ),
        (
            "_classes.csv",
            "My classes\r\nClass;Pixel Value\r\ndog;2,0\r\ncat;1,0\r\n;\r\n",
            make_stripe_mask(1, 2),
        ),
        (
            "class_dict.csv",
            '"id","Name","R","G","B"\n0,background,0,0,0\n1,"cat",9,0,0\n2,dog,0,0,9',
            make_stripe_mask((9, 0, 0), (0, 0, 9)),
        ),
    ],
    ids=range(6),
)
def test_class_table_variants_are_parsed(tmp_path, file_name, content, mask_pixels):
    dataset = write_and_open_dataset(tmp_path, {"images/a.jpg": IMAGE, "masks/a.png": mask_pixels, file_name: content})
    assert dataset.classes == ["background", "cat", "dog"] and np.array_equal(
        dataset["train"][0].label_map, make_stripe_mask(1, 2)
    )


def test_background_image_gets_no_labels_from_sibling_images(tmp_path):
    files = {f"images/{stem}.jpg": IMAGE for stem in ("day/a", "day/b", "night/c", "night/empty")}
    dataset = write_and_open_dataset(tmp_path, files | {f"labels/{stem}.txt": YOLO_ROW for stem in "abc"})
    assert (len(dataset["train"]), dataset["train"].object_count) == (4, 3)


def test_orphaned_yolo_label_does_not_label_an_image_with_the_same_stem(tmp_path):
    files = {f"{sequence}/images/5.jpg": IMAGE for sequence in "AB"} | {
        f"{sequence}/labels/5.txt": YOLO_ROW for sequence in "AB"
    }
    dataset = write_and_open_dataset(tmp_path, files | {"A/labels/0.txt": YOLO_ROW, "B/images/0.jpg": IMAGE})
    assert (len(dataset["train"]), dataset["train"].object_count) == (3, 2)
    assert "no image were skipped (1): A/labels/0.txt" in format_diagnostics(dataset)


@pytest.mark.parametrize(
    ("image_template", "reference", "label_file"),
    [
        ("images/clip{}/0.jpg", "0", "labels/clip{}/0.txt"),
        ("clip{}/images/0.jpg", "0", "clip{}/labels/0.txt"),
        ("clip{}/left/0.jpg", "D:\\videos\\clip{}\\left\\0.jpg", "clip7/labels.json"),
    ],
)
def test_lookup_among_many_equal_stems_scores_few_candidates(monkeypatch, image_template, reference, label_file):
    score_candidate = Mock(wraps=file_index._score_candidate)
    monkeypatch.setattr(file_index, "_score_candidate", score_candidate)
    paths = [image_template.format(clip) for clip in range(200)]
    frame_index = file_index.FileIndex(paths)
    assert [frame_index.find_file(reference.format(clip), label_file.format(clip)) for clip in range(200)] == paths
    assert score_candidate.call_count < 1000


def test_non_breaking_space_does_not_create_a_class(tmp_path):
    objects = [(name, CAT[1]) for name in ("big cat", "big\xa0cat")]
    assert write_and_open_dataset(tmp_path, {"a.jpg": IMAGE, "a.xml": make_voc_xml(objects)}).classes == ["big cat"]


def test_duplicate_class_name_for_two_mask_values_is_rejected(tmp_path):
    with pytest.raises(TercelError, match=r"classes\.txt has several values named 'cat'"):
        write_and_open_dataset(
            tmp_path, {"images/a.jpg": IMAGE, "masks/a.png": make_stripe_mask(1, 2), "classes.txt": "grass\ncat\ncat"}
        )
