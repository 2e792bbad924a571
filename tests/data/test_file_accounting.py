"""Every file in a dataset directory is used or reported, and draft labels are read only after review."""

import json
import shutil

import numpy as np
import pytest
from support.files import (
    IMAGE_SIZE,
    format_diagnostics,
    get_labeled_boxes,
    make_voc_xml,
    write_coco_dataset,
    write_file,
    write_image,
    write_noise_image,
)

import tercel
from tercel import Dataset, TercelError
from tercel.data.files.listing import GENERATED, list_directory
from tercel.data.files.manifest import FORMAT_1_MARKER, ManifestWriter, create_output_directory

YOLO_ROW = "0 0.5 0.5 0.2 0.2\n"
CORRECTED_ROW = "0 0.5 0.5 0.4 0.2\n"


def write_yolo_dataset(root, stems="ab"):
    write_file(root / "classes.txt", "cat\n")
    for stem in stems:
        write_noise_image(root / f"images/{stem}.jpg")
        write_file(root / f"labels/{stem}.txt", YOLO_ROW)


def write_drafts(root, labels_by_stem):
    """Write a YOLO label set as `predict` does. `labels_by_stem` maps each stem to its label text."""
    manifest = ManifestWriter()
    manifest.record_file(write_file(root / "data.yaml", "train: images\nnames: [cat]\n"), "classes")
    for stem, label_text in labels_by_stem.items():
        manifest.record_file(write_noise_image(root / f"images/{stem}.jpg"), "copy")
        manifest.record_file(write_file(root / f"labels/{stem}.txt", label_text), "draft")


def get_stems(dataset, split="train"):
    return sorted(record.name.rpartition("/")[2].partition(".")[0] for record in dataset[split].records)


def get_unused_files(result):
    return {name: reason for reason, names in result.unused_files.items() for name in names}


def test_clean_dataset_has_no_diagnostics(tmp_path):
    write_yolo_dataset(tmp_path)
    for name in ("README.md", "LICENSE", ".DS_Store", "labels/train.cache"):
        write_file(tmp_path / name, "text")
    dataset = Dataset.open(tmp_path)
    assert not list(dataset.diagnostics) and not dataset.diagnostics.notes
    assert len(get_unused_files(tercel.check(tmp_path))) == 4


@pytest.mark.parametrize("seed", range(5))
def test_every_added_file_is_listed(tmp_path, seed):
    rng = np.random.default_rng(seed)
    write_coco_dataset(tmp_path, [{"bbox": [1, 1, 9, 9]}])
    file_names = ["splits.json", "class_names.csv", "fold_0.txt", "clip.mp4", "more.zip", "b.jpg", "a.npy", "raw.cr2"]
    added_names = {rng.choice(["", "x/", "x/y/"]) + name for name in rng.choice(file_names, 5)}
    for name in added_names:
        write_noise_image(tmp_path / name) if name.endswith(".jpg") else write_file(tmp_path / name, "[]")
    result = tercel.check(tmp_path)
    assert get_unused_files(result).keys() == added_names
    assert added_names <= {name for diagnostic in result.problems for name in diagnostic.places}


def test_second_label_format_is_listed_with_its_flag(tmp_path):
    write_yolo_dataset(tmp_path)
    write_file(tmp_path / "xml/a.xml", make_voc_xml([("cat", (1, 1, 9, 9))]))
    assert "--format voc" in get_unused_files(tercel.check(tmp_path, format="yolo"))["xml/a.xml"]


@pytest.mark.parametrize(
    ("suffix", "header", "line_template"),
    [("txt", "", "{} 1 1 1"), ("csv", "image_id,age\n", "{},3"), ("csv", "name\n", "{}.jpg")],
)
def test_split_lists_with_headers_and_columns_are_read(tmp_path, suffix, header, line_template):
    for stem in "abc":
        write_noise_image(tmp_path / f"images/{stem}.jpg")
        write_image(tmp_path / f"masks/{stem}.png", np.ones(IMAGE_SIZE, np.uint8))
    for split, stems in (("train", "ac"), ("val", "b")):
        write_file(tmp_path / f"{split}.{suffix}", header + "\n".join(map(line_template.format, stems)))
    dataset = Dataset.open(tmp_path)
    assert (get_stems(dataset), get_stems(dataset, "val")) == (["a", "c"], ["b"])


def test_only_reviewed_drafts_are_included(tmp_path):
    write_yolo_dataset(tmp_path / "data")
    write_drafts(tmp_path / "drafts", {"c": "", "d": YOLO_ROW, "e": YOLO_ROW, "f": YOLO_ROW})
    write_file(tmp_path / "drafts/labels/e.txt", CORRECTED_ROW)
    write_file(tmp_path / "drafts/labels/f.txt", "")
    for name in ("images", "labels"):
        shutil.copytree(tmp_path / "drafts" / name, tmp_path / "data" / name, dirs_exist_ok=True)
    write_file(tmp_path / "data/train.txt", "\n".join(f"images/{stem}.jpg" for stem in "abcdef"))
    dataset = Dataset.open(tmp_path / "data")
    assert get_stems(dataset) == [*"abef"] and "--accept-drafts" in format_diagnostics(dataset)
    assert get_stems(Dataset.open(tmp_path / "data", accept_drafts=True)) == [*"abcdef"]


def test_draft_only_dataset_uses_pseudo_labels_and_has_no_background_images(tmp_path):
    write_drafts(tmp_path / "some", {"a": YOLO_ROW, "b": ""})
    dataset = Dataset.open(tmp_path / "some")
    assert get_stems(dataset) == ["a"] and "pseudo-labels" in format_diagnostics(dataset)
    write_drafts(tmp_path / "empty", {"a": ""})
    with pytest.raises(TercelError, match="--accept-drafts"):
        Dataset.open(tmp_path / "empty")


def test_format_1_drawings_and_empty_drafts_are_excluded(tmp_path):
    write_yolo_dataset(tmp_path)
    write_file(tmp_path / "old" / FORMAT_1_MARKER, "")
    write_noise_image(tmp_path / "old/a.jpg")
    for stem, label_text in (("a", CORRECTED_ROW), ("c", YOLO_ROW), ("d", "")):
        write_noise_image(tmp_path / f"old/yolo/images/{stem}.jpg")
        write_file(tmp_path / f"old/yolo/labels/{stem}.txt", label_text)
    shutil.copy(tmp_path / "images/a.jpg", tmp_path / "old/yolo/images")
    dataset = Dataset.open(tmp_path)
    assert get_stems(dataset) == [*"abc"] and dataset.diagnostics.unused_files[GENERATED] == ["old/a.jpg"]
    assert get_stems(Dataset.open(tmp_path / "old/yolo")) == [*"ac"]


def test_generated_files_are_identified_by_content(tmp_path):
    manifest = ManifestWriter()
    for name in ("a.jpg", "b.jpg"):
        manifest.write_file(tmp_path / name, b"drawing", "output")
    write_file(tmp_path / "b.jpg", b"user image")
    assert list_directory(tmp_path).names == ["b.jpg"]
    assert create_output_directory(tmp_path, "", "", ["a.jpg"]) == tmp_path
    with pytest.raises(TercelError, match=r"b\.jpg exists"):
        create_output_directory(tmp_path, "", "", ["b.jpg"])


@pytest.fixture(scope="module")
def model():
    return tercel.Model(tercel.create_model("fasterrcnn-tiny", classes=["cat"], image_size=64), threads=1)


@pytest.mark.parametrize("output_directory", ["images", ".", "predictions"])
def test_predicting_into_a_dataset_directory_does_not_change_the_dataset(tmp_path, model, output_directory):
    write_yolo_dataset(tmp_path)
    write_noise_image(tmp_path / "images/background.png")
    for stem in "ab":
        (tmp_path / f"images/{stem}.jpg").rename(tmp_path / f"images/{stem}.jpeg")
    expected = Dataset.open(tmp_path)
    formats = ["drawn", "coco", "yolo", "labelme"]
    tercel.predict(model, tmp_path / "images", out=tmp_path / output_directory, format=formats, threshold=0.0)
    actual = Dataset.open(tmp_path)
    assert [record.name for record in actual["train"].records] == [record.name for record in expected["train"].records]
    assert get_labeled_boxes(actual) == get_labeled_boxes(expected)


@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_labelme_drafts_are_recognized_without_their_manifest(tmp_path, model, threshold):
    sources = [write_noise_image(tmp_path / f"inputs/{stem}.png") for stem in "ab"]
    tercel.predict(model, sources, out=tmp_path / "drafts", format="labelme", threshold=threshold)
    shutil.copytree(tmp_path / "drafts/labelme", tmp_path / "data", ignore=shutil.ignore_patterns(".*"))
    reviewed_path = tmp_path / "data/a.json"
    reviewed_path.write_text(json.dumps(json.loads(reviewed_path.read_text()), indent=2))
    assert get_stems(Dataset.open(tmp_path / "data")) == ["a"]


def test_unsupported_split_and_class_lists_produce_a_warning(tmp_path):
    for stem in "ab":
        write_noise_image(tmp_path / f"JPEGImages/{stem}.jpg")
        write_image(tmp_path / f"SegmentationClass/{stem}.png", np.ones(IMAGE_SIZE, np.uint8))
    for name, stem in (("Segmentation/train", "a"), ("Segmentation/val", "b"), ("Segmentation/train_aug", "a")):
        write_file(tmp_path / f"ImageSets/{name}.txt", stem)
    write_file(tmp_path / "ImageSets/Main/train.txt", "a")
    write_file(tmp_path / "class_names.json", {"1": "cat"})
    warned_names = {name for diagnostic in Dataset.open(tmp_path).diagnostics for name in diagnostic.places}
    assert warned_names == {"ImageSets/Segmentation/train_aug.txt", "class_names.json"}


def test_split_word_in_an_image_name_does_not_override_its_directory(tmp_path):
    for split, stem in (("train", "a"), ("val", "my_train_1")):
        write_yolo_dataset(tmp_path / split, [stem])
    assert get_stems(Dataset.open(tmp_path), "val") == ["my_train_1"]
