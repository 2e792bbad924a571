"""The inputs and output files of `tercel.predict`."""

import csv
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from support.blobs import create_blob_model, get_expected_rows, make_scene, to_sorted_rows
from support.files import hash_directory, write_file, write_image

import tercel
from tercel import TercelError
from tercel.utils.file_io import use_staging_directory

IMAGE_NAMES = "a/1.png", "b/1.png", "b/[c] é.png"


@pytest.fixture
def image_directory(tmp_path):
    for seed, image_name in enumerate(IMAGE_NAMES):
        write_image(tmp_path / "in" / image_name, make_scene(seed))
    return tmp_path / "in"


def write_mjpeg_video(path, frame_count):
    """Write a video whose frame n has a red square with its left edge at x = 2n."""
    path.parent.mkdir(exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 12, (160, 64))
    for index in range(frame_count):
        writer.write(cv2.rectangle(np.zeros((64, 160, 3), np.uint8), (2 * index, 16, 32, 32), (0, 0, 255), -1))
    writer.release()
    return path


def read_coco_results(summary):
    return json.loads((summary.path / "predictions.json").read_bytes())


def read_csv_rows(summary):
    with (summary.path / "predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_all_source_types_produce_identical_results(image_directory, tmp_path):
    model = create_blob_model("detection")
    write_file(tmp_path / "list.txt", "".join(f"in/{name}\r\n" for name in IMAGE_NAMES))
    expected = read_coco_results(tercel.predict(model, image_directory, out=image_directory / "previous"))
    assert len({result["image_id"] for result in expected}) == 3
    paths = [image_directory / name for name in IMAGE_NAMES]
    for sources in (
        image_directory,
        f"{image_directory}/**/*.*",
        tmp_path / "list.txt",
        paths,
        iter(paths),
        [image_directory, *paths],
    ):
        assert read_coco_results(tercel.predict(model, sources, out=tmp_path / "out")) == expected
    assert [prediction.path for prediction in model.stream(image_directory)] == paths
    summary = tercel.predict(
        model, [make_scene(0), Image.fromarray(make_scene(1)), make_scene(2)], out=tmp_path / "arrays"
    )
    assert [result["bbox"] for result in read_coco_results(summary)] == [result["bbox"] for result in expected]
    assert (summary.path / "2.jpg").exists()


def test_unreadable_files_are_reported_and_the_others_are_predicted(image_directory, tmp_path):
    write_file(image_directory / "a/0.jpg", "text"), write_file(image_directory / "a/0.mp4", "text")
    summary = tercel.predict(
        create_blob_model("detection"), [image_directory, image_directory / "missing.jpg"], out=tmp_path / "out"
    )
    assert summary.images == 3 and len(summary.unreadable) == 3
    assert all(name in " ".join(summary.unreadable) for name in ("0.jpg", "0.mp4", "missing.jpg"))


@pytest.mark.parametrize(
    ("task", "format_name"),
    [
        ("detection", "yolo"),
        ("detection", "labelme"),
        ("instance", "yolo"),
        ("instance", "labelme"),
        ("instance", "masks"),
    ],
)
def test_written_labels_open_as_a_dataset(image_directory, tmp_path, task, format_name):
    model = create_blob_model(task, ["=1+1", "../x", "no"])
    tercel.predict(model, image_directory, out=tmp_path / "out", format=["drawn", format_name])
    dataset = tercel.Dataset.open(tmp_path / "out" / format_name, task=task if format_name == "masks" else None)
    assert (dataset.format, dataset.task, dataset.classes, len(dataset["train"])) == (
        format_name,
        task,
        model.classes,
        3,
    )
    for sample in dataset["train"]:
        assert np.array(to_sorted_rows(sample.labels, sample.boxes)) == pytest.approx(
            np.array(get_expected_rows(sample.image)), abs=1
        )
    assert tercel.evaluate(model, dataset)["mask" if task == "instance" else "box"]["AP50"] == pytest.approx(1)
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out"}


@pytest.mark.parametrize("category_ids", [(0, 1, 2), (0, 7, 40)])
def test_written_label_maps_open_as_a_dataset(image_directory, tmp_path, category_ids):
    summary = tercel.predict(
        create_blob_model("semantic", category_ids=category_ids),
        image_directory,
        out=tmp_path / "out",
        format=["masks", "csv"],
    )
    dataset = tercel.Dataset.open(summary.path / "masks")
    assert (dataset.task, dataset.classes, len(dataset["train"])) == ("semantic", ["red", "green", "blue"], 3)
    assert all(np.array_equal(sample.label_map, sample.image.argmax(2)) for sample in dataset["train"])
    assert np.array_equal(
        Image.open(summary.path / "masks/class_masks/a/1.png"), np.take(category_ids, make_scene(0).argmax(2))
    )
    assert [int(row["pixels"]) for row in read_csv_rows(summary)[:3]] == np.bincount(
        make_scene(0).argmax(2).ravel()
    ).tolist()


def test_csv_escapes_class_and_file_names(tmp_path):
    classes = ["=1+1", '猫, "b"\nc', "@x"]
    summary = tercel.predict(
        create_blob_model("instance", classes),
        write_image(tmp_path / "-1.png", make_scene(0)),
        out=tmp_path / "out",
        format="csv",
    )
    csv_names = ["'=1+1", classes[1], "'@x"]
    rows = read_csv_rows(summary)
    box_rows = [[csv_names.index(row["class"]), *(float(row[key]) for key in ("x1", "y1", "x2", "y2"))] for row in rows]
    assert sorted(box_rows) == get_expected_rows(make_scene(0))
    assert {row["file"] for row in read_csv_rows(summary)} == {"'-1.png"}


def test_corrected_labels_are_never_replaced(image_directory, tmp_path):
    model = create_blob_model("semantic")
    tercel.predict(model, image_directory / "a", out=tmp_path / "out", format="masks")
    initial_hashes = hash_directory(tmp_path)
    for second_model, source, format_name in (
        (model, "a", "masks"),
        (model, "a", ()),
        (create_blob_model("semantic", "xyz"), IMAGE_NAMES[2], "masks"),
    ):
        with pytest.raises(TercelError, match="corrections"):
            tercel.predict(second_model, image_directory / source, out=tmp_path / "out", format=format_name)
    assert hash_directory(tmp_path) == initial_hashes


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("detection", {"format": "masks"}, "predicts boxes"),
        ("semantic", {"format": "coco"}, "predicts label maps"),
        ("detection", {"format": "yolov8"}, "Did you mean 'yolo'"),
        ("detection", {"threshold": 50}, "between 0 and 1"),
    ],
)
def test_invalid_setting_creates_no_output_directory(image_directory, tmp_path, task, settings, message):
    with pytest.raises(TercelError, match=message):
        tercel.predict(create_blob_model(task), image_directory, out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_video_source_produces_an_annotated_video_and_per_frame_results(tmp_path):
    model, path = create_blob_model("detection"), write_mjpeg_video(tmp_path / "in/clip é.avi", 60)
    shutil.copy(path, tmp_path / "in/other.avi")
    summary = tercel.predict(model, path.parent, out=tmp_path / "out", format=["drawn", "coco", "yolo"])
    clip_results = [result for result in read_coco_results(summary) if result["file_name"] == path.name]
    assert summary.images == 120 and [result["frame"] for result in clip_results] == list(range(60))
    assert [result["bbox"][0] for result in clip_results] == pytest.approx(range(0, 120, 2), abs=1)
    assert {result["category_name"] for result in clip_results} == {"red"}
    assert [prediction.frame for prediction in model.stream(path)] == list(range(60))
    assert len(tercel.Dataset.open(summary.path / "yolo")["train"]) == 120
    for video_name in ("clip é.mp4", "other.mp4"):
        capture = cv2.VideoCapture(str(summary.path / video_name))
        assert (capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)) == (60, 12)
        assert capture.read()[1][36, 16].tolist() == pytest.approx([0, 0, 255], abs=40)


def test_truncated_video_is_predicted_up_to_the_truncation_and_reported(tmp_path):
    path = write_mjpeg_video(tmp_path / "clip.avi", 60)
    write_file(path, path.read_bytes()[: path.stat().st_size // 2])
    summary = tercel.predict(create_blob_model("detection"), path, out=tmp_path / "out")
    assert 10 < summary.images < 50 and "clip.avi is truncated" in summary.unreadable[0]
    frame_indices = []
    with pytest.raises(TercelError, match="is truncated"):
        frame_indices.extend(prediction.frame for prediction in create_blob_model("detection").stream(path))
    assert frame_indices == list(range(summary.images))


def test_default_threshold_is_read_from_the_model_spec(tmp_path):
    assert create_blob_model("detection").threshold == 0.5
    model = create_blob_model("detection", threshold=0.9)
    assert not model.predict(make_scene(0)) and model.predict(make_scene(0), 0.5)
    summary = tercel.predict(model, make_scene(0), out=tmp_path)
    assert summary.threshold == 0.9 and read_coco_results(summary) == []


@pytest.mark.parametrize("task", ["detection", "instance", "semantic"])
def test_predictions_convert_to_supervision(task):
    supervision = pytest.importorskip("supervision")
    image = make_scene(0)
    prediction = create_blob_model(task).predict(image)
    detections = prediction.to_supervision()
    assert detections["class_name"].tolist() == [prediction.classes[label] for label in detections.class_id]
    if task == "semantic":
        assert np.array_equal(detections.mask.argmax(0), image.argmax(2))
    else:
        assert to_sorted_rows(detections.class_id, detections.xyxy) == get_expected_rows(image)
        assert not prediction[:0].to_supervision()
        assert task == "detection" or np.array_equal(detections.mask, prediction.masks)
    assert (supervision.BoxAnnotator().annotate(image.copy(), detections) != image).any()


def test_staging_directory_has_default_permissions_and_is_removed_on_error(tmp_path):
    (tmp_path / "reference").mkdir()
    with (
        pytest.raises(KeyboardInterrupt),
        use_staging_directory(tmp_path) as first_directory,
        use_staging_directory(tmp_path) as second_directory,
    ):
        assert (
            first_directory != second_directory
            and first_directory.stat().st_mode == (tmp_path / "reference").stat().st_mode
        )
        write_file(first_directory / "a/b.txt", "partial")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [tmp_path / "reference"]


def test_staging_directory_error_names_the_unwritable_parent(tmp_path, monkeypatch):
    def raise_permission_error(path, **_):
        if path != tmp_path:
            raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "mkdir", raise_permission_error)
    with pytest.raises(TercelError, match=r"Cannot write to .*denied.*--out"), use_staging_directory(tmp_path):
        pass
