"""Tool-specific conventions of annotation exports, for which a literal interpretation produces incorrect labels."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from support.files import (
    IMAGE_SIZE,
    decode_instance_mask,
    format_diagnostics,
    get_labeled_boxes,
    make_coco_document,
    write_file,
    write_image,
    write_noise_image,
)

import tercel
from tercel import Dataset, TercelError

ROW, CAT = "0 0.2 0.2 0.2 0.2\n", ("cat", [10, 5, 30, 15])
ORIGINAL_SIZE = {"original_width": 100, "original_height": 50}
BOX = {"x": 10, "y": 10, "width": 20, "height": 20, "rectanglelabels": ["cat"]}


def write_dataset(root, image_names, files):
    for name in image_names:
        write_noise_image(root / name)
    for name, content in files.items():
        write_file(root / name, content)
    return root


def read_split_images(path):
    return {name: [record.name for record in split.records] for name, split in Dataset.open(path).items()}


def make_task(image_path, *values):
    results = [ORIGINAL_SIZE | {"id": str(index), "value": value} for index, value in enumerate(values)]
    return {"data": {"image": image_path}, "annotations": [{"result": results}]}


def make_square(label, min_coordinate, max_coordinate, shape_type="polygon"):
    return {
        "label": label,
        "shape_type": shape_type,
        "points": [
            [min_coordinate, min_coordinate],
            [max_coordinate, min_coordinate],
            [max_coordinate, max_coordinate],
            [min_coordinate, max_coordinate],
        ],
    }


def write_labelme(root, *shapes, has_size=True):
    size = {"imageHeight": 50, "imageWidth": 100} if has_size else {}
    return write_dataset(root, ["a.jpg"], {"a.json": {"shapes": shapes, "imagePath": "a.jpg"} | size})


def test_yolo_export_has_only_polygons_and_its_placeholder_val_is_ignored(tmp_path):
    tercel.convert(
        write_labelme(tmp_path / "in", make_square("cat", 0, 5), make_square("cat", 10, 20, "rectangle")),
        tmp_path / "out",
        to="yolo",
    )
    line = (tmp_path / "out/labels/train/a.txt").read_text().splitlines()[1]
    assert [*map(float, line.split())] == [0, 0.1, 0.2, 0.2, 0.2, 0.2, 0.4, 0.1, 0.4]
    assert yaml.safe_load((tmp_path / "out/data.yaml").read_text())["val"] == "images/train"
    assert read_split_images(tmp_path / "out") == {"train": ["images/train/a.jpg"]}


@pytest.mark.parametrize("base_path", ["v2", "./v2/", "../datasets/v2", "C:\\me\\v2"])
@pytest.mark.parametrize("prefix", ["", "../"])
def test_yolo_splits_are_relative_to_the_path_key(tmp_path, base_path, prefix):
    stems = [f"{version}/images/{split}/a" for version in ("v1", "v2") for split in ("train", "val")]
    files = {f"{stem.replace('images', 'labels')}.txt": ROW for stem in stems}
    files["data.yaml"] = f"path: {base_path}\ntrain: {prefix}images/train\nval: {prefix}images/val\nnames: [cat]"
    write_dataset(tmp_path, [f"{stem}.jpg" for stem in stems], files)
    assert read_split_images(tmp_path) == {"train": ["v2/images/train/a.jpg"], "val": ["v2/images/val/a.jpg"]}


@pytest.mark.parametrize("negatives_path", ["images/negatives", "more.txt"])
def test_yolo_negatives_are_background_but_an_unlabeled_split_is_not(tmp_path, negatives_path):
    images = ["images/train/a.jpg", "images/negatives/n.jpg", "images/test/t.jpg"]
    yaml_text = f"train: [images/train, {negatives_path}]\ntest: images/test\nnames: [cat]"
    write_dataset(tmp_path, images, {"labels/train/a.txt": ROW, "data.yaml": yaml_text, "more.txt": images[1]})
    assert read_split_images(tmp_path) == {"train": images[:2]}


@pytest.mark.parametrize("is_minimal", [False, True])
@pytest.mark.parametrize(("shape", "region_type"), [("vertices", "vectorlabels"), ("imageDataURL", "bitmasklabels")])
def test_label_studio_unsupported_region_types_are_rejected(tmp_path, is_minimal, shape, region_type):
    value = {shape: "", region_type: ["cat"]}
    row = {"image": "a.jpg", "label": [ORIGINAL_SIZE | value]} if is_minimal else make_task("a.jpg", BOX, value)
    with pytest.raises(TercelError, match=f"a.jpg has a region of the type '{region_type}'"):
        Dataset.open(write_dataset(tmp_path, ["a.jpg"], {"e.json": [row]}))


def test_createml_is_not_detected_as_label_studio(tmp_path):
    rows = [{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": {"x": 5, "y": 5}}]}]
    with pytest.raises(TercelError, match="Found no labels"):
        Dataset.open(write_dataset(tmp_path, ["a.jpg"], {"e.json": rows}))


@pytest.mark.parametrize("row_step", [1, -1])
@pytest.mark.parametrize("empty_id", [None, ""])
def test_json_min_uses_the_newest_annotation_and_skips_unannotated_tasks(tmp_path, row_step, empty_id):
    rows = [
        {"image": "a.jpg", "id": 1, "annotation_id": 9, "created_at": "2025-02-01", "label": [ORIGINAL_SIZE | BOX]},
        {"image": "a.jpg", "id": 1, "annotation_id": 3, "created_at": "2025-01-01"},
        {"image": "b.jpg", "id": 2, "annotation_id": empty_id},
    ]
    dataset = Dataset.open(write_dataset(tmp_path, ["a.jpg", "b.jpg"], {"e.json": rows[::row_step]}))
    assert (
        get_labeled_boxes(dataset) == [CAT]
        and len(dataset["train"]) == 1
        and "never annotated" in format_diagnostics(dataset)
    )


def test_uploaded_names_resolve_to_the_original_unless_ambiguous(tmp_path):
    row = make_task("/data/upload/1/0a1b2c3d-my_photo_1.jpg", BOX, {"choices": ["sunny"]})
    assert read_split_images(write_dataset(tmp_path, ["my photo (1).jpg"], {"e.json": [row]})) == {
        "train": ["my photo (1).jpg"]
    }
    with pytest.raises(TercelError, match="could be any of"):
        Dataset.open(write_dataset(tmp_path, ["my_photo_1.jpg"], {}))


@pytest.mark.parametrize("has_size", [False, True])
@pytest.mark.parametrize("shape_type", ["polygon", "rectangle"])
def test_labelme_shapes_are_rasterized_in_file_order(tmp_path, has_size, shape_type):
    lower_shapes = make_square("_background_", 0, 50), make_square("cat", 21, 23)
    upper_shapes = make_square("_background_", 20, 30), make_square("__ignore__", 12, 16), make_square("cat", 24, 26)
    root = write_labelme(
        tmp_path / "in", *lower_shapes, make_square("cat", 10, 40, shape_type), *upper_shapes, has_size=has_size
    )
    assert decode_instance_mask(Dataset.open(root)).sum() == 30**2 - 10**2 - 4**2
    tercel.convert(root, tmp_path / "out", to="masks")
    instance_ids = np.array(Image.open(tmp_path / "out/instance_masks/train/a.png"))
    assert instance_ids.diagonal()[[11, 14, 22, 25]].tolist() == [1, 0, 0, 2]


def test_labelme_box_is_not_rasterized_under_an_ignore_region(tmp_path):
    root = write_labelme(
        tmp_path / "in", make_square("cat", 10, 40, "rectangle"), make_square("__ignore__", 5, 20, "rectangle")
    )
    assert Dataset.open(root).task == "detection"
    tercel.convert(root, tmp_path / "out", to="masks")
    assert np.array(Image.open(tmp_path / "out/instance_masks/train/a.png")).sum() == 30**2 - 10**2


@pytest.mark.parametrize(
    ("image", "task_ids", "meta_xml", "cause"),
    [
        ("a.jpg", "1", "", "not named by"),
        ("frame_000001.jpg", "1", "<task><mode>annotation</mode></task>", "not named by"),
        ("frame_000001.jpg", "12", "", "a project"),
        ("frame_000001.jpg", "2", "<project><tasks><task/><task/></tasks></project>", "a project"),
    ],
)
def test_cvat_tracks_with_unresolvable_frames_are_rejected(tmp_path, image, task_ids, meta_xml, cause):
    box_xml = '<box frame="1" xtl="1" ytl="1" xbr="9" ybr="9"/>'
    tracks = "".join(f'<track label="cat" task_id="{task_id}">{box_xml}</track>' for task_id in task_ids)
    write_dataset(tmp_path, [image], {"annotations.xml": f"<annotations><meta>{meta_xml}</meta>{tracks}</annotations>"})
    with pytest.raises(TercelError, match=f"{cause}.*CVAT for images"):
        Dataset.open(tmp_path)


@pytest.mark.parametrize("class_name", ["crack, deep", "a;b", "size: 1,5"])
def test_a_labelmap_name_may_contain_separators(tmp_path, class_name):
    write_image(tmp_path / "SegmentationClass/a.png", np.full((*IMAGE_SIZE, 3), (250, 50, 83), np.uint8))
    write_dataset(tmp_path, ["JPEGImages/a.jpg"], {"labelmap.txt": f"background:0,0,0::\n{class_name}:250,50,83::\n"})
    assert Dataset.open(tmp_path).classes == ["background", class_name]


def test_path_arguments_match_on_a_case_insensitive_file_system(tmp_path, monkeypatch):
    write_dataset(
        tmp_path,
        ["a.jpg"],
        {"Labe\u0301ls/A.json": make_coco_document([{"bbox": [10, 5, 20, 10]}]), "Own.json": make_coco_document([])},
    )
    monkeypatch.setattr(
        Path, "exists", lambda path, original_exists=Path.exists: tmp_path in path.parents or original_exists(path)
    )
    assert get_labeled_boxes(tmp_path, labels="labéls") == get_labeled_boxes(tmp_path, labels="labéls/a.json") == [CAT]
    assert read_split_images(tmp_path / "own.json") == {"train": ["a.jpg"]}
