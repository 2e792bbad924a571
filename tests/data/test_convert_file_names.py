"""The output of every writer round-trips without loss, for arbitrary image file names."""

import numpy as np
import pytest
from PIL import Image
from support.files import make_coco_document, write_file

import tercel
from tercel import Dataset

STEMS = [
    *("train", "val", "test", "trainval", "val_01", "train2", "my_test_image", "valid-set"),
    *("classes", "labels", "label_list", "class_names", "labelmap", "README", "notes", "LICENSE", "data", "obj"),
    *("a", "A", "a-1", "a_mask", "mask", "mask_a", "a_gt", "a_label", "seg", "a_gtFine_labelIds", "a_leftImg8bit"),
    *("a.jpg", "a.png", "a.b.c", "train.txt", "a.xml", "a.json", "a.", "scan.2024 left", "a.jpg, b", "1", "1.0"),
    *("a b", " a", "a ", "#1", "'a'", '"a"', "a%20b", "a?d=b", "a&b<c>", "0a1b2c3d-a", "a -1", "a\tb", "a\nb"),
    *("猫", "é", "e\u0301", "ß", "ss", "0 0.5 0.5 0.2 0.2", "instances_train", "captions", "imagePath", "shapes"),
]
FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".jpg", ".JPG", ".jpeg", ".jfif", ".jpe"), "JPEG"),
    ".png": "PNG",
    ".PNG": "PNG",
    ".bmp": "BMP",
    ".tif": "TIFF",
    ".gif": "GIF",
    ".ppm": "PPM",
    ".webp": "WEBP",
}


def write_dataset(root, file_names, rng, splits):
    """Write a COCO dataset with each image in a separate directory. Each image has a different width."""
    split_contents = {split: ([], []) for split in splits}
    for index, name in enumerate(file_names):
        images, annotations = split_contents[splits[index % len(splits)]]
        path = root / f"d{index}" / name
        path.parent.mkdir(parents=True)
        pixels = rng.integers(0, 256, (24, 24 + index, 3), np.uint8)
        Image.fromarray(pixels).save(path, FORMAT_BY_SUFFIX[name[name.rfind(".") :]])
        images.append({"id": index, "file_name": f"d{index}/{name}", "height": 24, "width": 24 + index})
        for _ in range(1 if index == 0 else rng.integers(3)):
            box = rng.integers([0, 0, 3, 3], [12, 12, 12, 12]).tolist()
            annotations.append({"image_id": index, "category_id": int(rng.integers(1, 3)), "bbox": box})
    categories = [{"id": 1, "name": "train"}, {"id": 2, "name": "mask"}]
    for split, (images, annotations) in split_contents.items():
        write_file(root / f"{split}.json", make_coco_document(annotations, images, categories))
    return root


def summarize_dataset(dataset):
    """Return the split, pixels and objects of each image, by image width."""
    return {
        sample.image.shape[1]: (
            split_name,
            sample.image.tobytes(),
            [dataset.classes[label] for label in sample.labels],
            sample.boxes.round(2).tolist(),
        )
        for split_name, split in dataset.items()
        for sample in split
    }


def assert_round_trip(tmp_path, file_names, rng, splits):
    source = Dataset.open(write_dataset(tmp_path / "source", file_names, rng, splits), format="coco")
    expected = summarize_dataset(source)
    assert len(expected) == len(file_names)
    for target_format in ("coco", "voc", "yolo"):
        tercel.convert(source, tmp_path / target_format, to=target_format)
        dataset = Dataset.open(tmp_path / target_format)
        assert (dataset.format, dataset.classes) == (target_format, source.classes)
        assert summarize_dataset(dataset) == expected
        assert [str(diagnostic) for diagnostic in dataset.diagnostics] == []


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_round_trip_with_all_file_names(tmp_path, suffix):
    file_names = [stem + suffix for stem in STEMS]
    assert_round_trip(tmp_path, file_names, np.random.default_rng(0), ["train", "val", "test"])


@pytest.mark.parametrize("seed", range(20))
def test_round_trip_with_random_file_names(tmp_path, seed):
    rng = np.random.default_rng(seed)
    file_names = [str(rng.choice(STEMS) + rng.choice(list(FORMAT_BY_SUFFIX))) for _ in range(rng.integers(2, 7))]
    assert_round_trip(tmp_path, file_names, rng, ["train", "val"][: 1 + seed % 2])


def test_yolo_output_has_only_common_suffixes(tmp_path):
    source = write_dataset(tmp_path / "source", ["a.jfif", "b.gif", "c.ppm"], np.random.default_rng(0), ["train"])
    tercel.convert(source, tmp_path / "yolo", to="yolo")
    assert sorted(path.name for path in (tmp_path / "yolo/images/train").iterdir()) == ["a.jpg", "b.png", "c.png"]
    assert (tmp_path / "yolo/images/train/a.jpg").read_bytes() == (source / "d0/a.jfif").read_bytes()
