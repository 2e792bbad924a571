"""`convert` preserves labels, reports information loss, and overwrites nothing."""

import json

import numpy as np
import pytest
from support.files import (
    decode_instance_mask,
    get_labeled_boxes,
    hash_directory,
    make_coco_document,
    write_coco_dataset,
    write_file,
    write_image,
    write_noise_image,
)

import tercel
from tercel import Dataset, TercelError, masks
from tercel.data.writers.registry import WRITERS, get_write_function
from tercel.tasks import BOXES, TASK_OUTPUTS

CLASSES = ["zebra", "=1+1", "猫 <b>&", "../x", "no"]


def write_random_dataset(root, seed, with_masks):
    """Write a COCO dataset whose instances do not overlap, so that an instance id image can represent them."""
    rng = np.random.default_rng(seed)
    for split in ("train", "val"):
        images, annotations = [], []
        for image_index in range(3):
            size = rng.integers(60, 90, 2).tolist()
            write_noise_image(root / split / f"{image_index}.jpg", size)
            images.append({"id": image_index, "file_name": f"{image_index}.jpg", "height": size[0], "width": size[1]})
            for cell_index in range(image_index * 2 - rng.integers(2)):
                x, y, width, height = (
                    rng.uniform([0, 0, 8, 8], [5, 5, 14, 40]) + np.array([cell_index % 3 * 20, 0, 0, 0])
                ).tolist()
                if cell_index < 3:
                    annotation = {
                        "image_id": image_index,
                        "category_id": int(rng.integers(5)) * 2,
                        "bbox": [x, y, width, height],
                    }
                    if with_masks:
                        rle = masks.to_rle([[x, y, x + width, y, x + width, y + height]], size)
                        x, y, right, bottom = masks.measure_rle(rle)[0]
                        annotation |= {
                            "bbox": [x, y, right - x, bottom - y],
                            "segmentation": rle | {"counts": rle["counts"].decode()},
                        }
                    annotations.append(annotation)
        write_file(
            root / f"{split}.json",
            make_coco_document(
                annotations, images, [{"id": class_index * 2, "name": name} for class_index, name in enumerate(CLASSES)]
            ),
        )
    return root


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("with_masks", [False, True])
@pytest.mark.parametrize("target_format", ["coco", "voc", "yolo", "masks"])
def test_round_trip_preserves_classes_and_boxes(tmp_path, target_format, with_masks, seed):
    source = Dataset.open(write_random_dataset(tmp_path / "a", seed, with_masks))
    source_hashes = hash_directory(tmp_path / "a")
    tercel.convert(tmp_path / "a", tmp_path / "b", to=target_format)
    tercel.convert(tmp_path / "b", tmp_path / "c", to="coco", task="instance" if target_format == "masks" else None)
    restored_dataset = Dataset.open(tmp_path / "c")
    assert (
        hash_directory(tmp_path / "a") == source_hashes
        and restored_dataset.classes == CLASSES
        and list(restored_dataset) == ["train", "val"]
    )
    for split in source:
        expected, actual = get_labeled_boxes(source, split), get_labeled_boxes(restored_dataset, split)
        assert [name for name, _ in actual] == [name for name, _ in expected]
        assert np.abs(np.array([box for _, box in actual]) - [box for _, box in expected]).max() <= (
            0.7 if target_format == "masks" else 0.002
        )
        assert [record.digest for record in restored_dataset[split].records] == [
            record.digest for record in source[split].records
        ]
        for index in range(len(expected) if with_masks and target_format != "voc" else 0):
            assert np.array_equal(
                decode_instance_mask(restored_dataset, index, split), decode_instance_mask(source, index, split)
            )


def test_class_masks_preserve_labels_and_void_pixels(tmp_path):
    mask = np.array([[0, 0, 4, 4, 9, 9]], np.uint8).repeat(4, 0)
    write_noise_image(tmp_path / "a/images/1.jpg", mask.shape), write_image(tmp_path / "a/masks/1.png", mask)
    tercel.convert(tmp_path / "a", tmp_path / "b", to="masks", ignore=9)
    dataset = Dataset.open(tmp_path / "b")
    assert dataset.classes == ["0", "4"] and dataset["train"][0].label_map[0].tolist() == [0, 0, 1, 1, -1, -1]
    with pytest.raises(TercelError, match="no objects to write"):
        tercel.convert(tmp_path / "a", tmp_path / "c", to="coco")


def test_information_loss_is_reported(tmp_path):
    annotation = {"bbox": [0, 0, 30, 9], "segmentation": [[0, 0, 9, 0, 9, 9], [20, 0, 30, 0, 30, 9]]}
    root = write_coco_dataset(tmp_path / "a", [annotation, annotation | {"iscrowd": 1}])
    losses = {
        target_format: " ".join(tercel.convert(root, tmp_path / target_format, to=target_format).lost)
        for target_format in ("coco", "voc", "yolo", "masks")
    }
    assert losses["coco"] == "" and "Masks were omitted" in losses["voc"] and "void" in losses["masks"]
    assert "Crowd regions were omitted" in losses["yolo"] and "several parts" in losses["yolo"]
    assert (
        np.abs(
            decode_instance_mask(Dataset.open(tmp_path / "yolo")).sum() - decode_instance_mask(Dataset.open(root)).sum()
        )
        <= 2
    )
    assert (
        json.loads((tmp_path / "coco/annotations/instances_train.json").read_text())["annotations"][1]["iscrowd"] == 1
    )


def test_existing_files_are_not_overwritten(tmp_path):
    root = write_coco_dataset(tmp_path / "a", [{"bbox": [1, 1, 5, 5]}])
    write_file(tmp_path / "b/notes.txt", "user content")
    expected_hashes = hash_directory(tmp_path)
    for output_path in (root, root / "voc", tmp_path / "b", tmp_path / "b/notes.txt"):
        with pytest.raises(TercelError, match="Choose"):
            tercel.convert(root, output_path, to="voc")
    assert hash_directory(tmp_path) == expected_hashes


def test_later_output_type_overrides_the_writer_and_unregistered_type_is_skipped(tmp_path, monkeypatch):
    dataset = Dataset.open(write_coco_dataset(tmp_path, [{"bbox": [1, 1, 5, 5]}]))
    monkeypatch.setitem(TASK_OUTPUTS, "detection", (BOXES, "custom", "unregistered"))
    monkeypatch.setitem(WRITERS, "custom", {"voc": print})
    assert get_write_function(dataset, "voc") is print
    assert get_write_function(dataset, "coco") is WRITERS[BOXES]["coco"]
