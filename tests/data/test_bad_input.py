"""Corrupt or oversized input either succeeds or raises a `TercelError` that names the file."""

import json
import re
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from support.files import (
    IMAGE_SIZE,
    make_coco_document,
    make_voc_xml,
    write_coco_dataset,
    write_file,
    write_image,
    write_noise_image,
)

import tercel
from tercel import Dataset, TercelError
from tercel.evaluation.evaluator import DatasetEvaluator
from tercel.tasks import BOXES

POLYGON = [10, 5, 30, 5, 30, 15]
VIA_SHAPES = [
    {"name": "polygon", "all_points_x": POLYGON[::2], "all_points_y": POLYGON[1::2]},
    {"name": "circle", "cx": 9, "cy": 9, "r": 4},
]
STUDIO_VALUES = [
    {"x": 1, "y": 2, "width": 30, "height": 40, "rectanglelabels": ["cat"]},
    {"points": [[1, 2], [30, 2], [9, 40]], "polygonlabels": ["cat"]},
]
VALID_FILES = {
    "coco.json": make_coco_document(
        [
            {"bbox": [10, 5, 20, 10], "segmentation": [POLYGON], "area": 100, "iscrowd": 0},
            {"bbox": [0, 0, 2, 50], "segmentation": {"size": list(IMAGE_SIZE), "counts": [0, 100, 4900]}},
            {"bbox": [0, 0, 2, 50], "segmentation": {"size": list(IMAGE_SIZE), "counts": "0T3Ti4"}},
        ]
    ),
    "a.xml": make_voc_xml([("cat", [10, 5, 30, 15], "<difficult>0</difficult>")], head="<filename>a.jpg</filename>"),
    "a.txt": "0 0.5 0.5 0.2 0.4\n1 0.1 0.2 0.3 0.2 0.3 0.6\n",
    "a.json": {
        "shapes": [
            {"label": "cat", "points": [[1, 2], [30, 2], [9, 40]], "group_id": 1, "shape_type": shape_type}
            for shape_type in ("polygon", "circle")
        ],
        "imagePath": "a.jpg",
        "imageHeight": 50,
        "imageWidth": 100,
    },
    "cvat.xml": '<annotations><image id="0" name="a.jpg" width="100" height="50">'
    '<polygon label="cat" points="0,0;10,0;0,10"/>'
    '<mask label="cat" rle="1, 3, 2" left="7" top="8" width="3" height="2"/></image></annotations>',
    "studio.json": [
        {
            "data": {"image": "a.jpg"},
            "annotations": [
                {"result": [{"original_width": 100, "original_height": 50, "value": value} for value in STUDIO_VALUES]}
            ],
        }
    ],
    "via.json": {
        "a": {
            "filename": "a.jpg",
            "regions": [{"shape_attributes": shape, "region_attributes": {"k": "cat"}} for shape in VIA_SHAPES],
        }
    },
    "data.yaml": "train: .\nnames:\n  0: cat\n  1: dog\n",
}
REPLACEMENT_TOKENS = [
    *("null", "-1", "0", "1e308", "1e9", "99999999999999999999", '""', '"x"'),
    *("[]", "[[]]", "{}", "true", "nan", "2.5"),
]


def mutate_text(text, rng):
    """Return `text` as bytes, with one token replaced or removed, with one byte replaced, or truncated."""
    selector = rng.random()
    if selector < 0.75:
        pattern = r'"[^"]*"|[\w.]+|\[[^\[\]]*\]|\{[^{}]*\}' if rng.random() < 0.5 else r"\b[\d.]+|\[[^\[\]]*\]"
        tokens = list(re.finditer(pattern, text))
        token = tokens[rng.integers(len(tokens))]
        return (text[: token.start()] + rng.choice([*REPLACEMENT_TOKENS, ""]) + text[token.end() :]).encode()
    content, offset = text.encode(), rng.integers(len(text))
    return (
        content[:offset] if selector < 0.85 else content[:offset] + bytes([rng.integers(256)]) + content[offset + 1 :]
    )


def load_and_evaluate(root):
    """Open the dataset at `root`, load every sample, and evaluate an empty prediction."""
    dataset = Dataset.open(root)
    for split in dataset.values():
        assert all(np.isfinite(sample.boxes).all() for sample in split)
        if split and BOXES in split.output_types and dataset.classes:
            evaluator = DatasetEvaluator(split, dataset.classes)
            evaluator.process(0, tercel.Prediction(size=IMAGE_SIZE, classes=dataset.classes))
            evaluator.evaluate()


@pytest.mark.parametrize("file_name", VALID_FILES)
@pytest.mark.parametrize("mutation_count", [150, pytest.param(1500, marks=pytest.mark.slow)])
def test_mutated_annotation_files_load_or_raise(tmp_path, file_name, mutation_count):
    rng, text = (
        np.random.default_rng(mutation_count),
        VALID_FILES[file_name] if isinstance(VALID_FILES[file_name], str) else json.dumps(VALID_FILES[file_name]),
    )
    write_noise_image(tmp_path / "a.jpg"), write_file(tmp_path / file_name, text)
    if file_name == "data.yaml":
        write_file(tmp_path / "a.txt", VALID_FILES["a.txt"])
    load_and_evaluate(tmp_path)
    error_count = 0
    for _ in range(mutation_count):
        content = write_file(tmp_path / file_name, mutate_text(text, rng)).read_bytes()
        try:
            load_and_evaluate(tmp_path)
        except TercelError as error:
            assert file_name in str(error), content
            error_count += 1
        except BaseException as error:
            error.add_note(repr(content))
            raise
    assert 0 < error_count < mutation_count


@pytest.mark.parametrize("file_name", ["images/a.jpg", "masks/a.png"])
def test_mutated_images_load_or_raise(tmp_path, file_name):
    (
        write_noise_image(tmp_path / "images/a.jpg", orientation=1),
        write_image(tmp_path / "masks/a.png", np.tri(*IMAGE_SIZE, dtype=np.uint8)),
    )
    rng, original_bytes, error_count = np.random.default_rng(0), (tmp_path / file_name).read_bytes(), 0
    for _ in range(100):
        offset = rng.integers(min(len(original_bytes), 300))
        write_file(
            tmp_path / file_name,
            original_bytes[:offset] + (rng.bytes(2) + original_bytes[offset + 2 :]) * (rng.random() < 0.8),
        )
        try:
            load_and_evaluate(tmp_path)
        except TercelError as error:
            assert file_name in str(error)
            error_count += 1
    assert 0 < error_count < 100


def write_oversized_png(root):
    def encode_chunk(chunk_type, content):
        return (
            struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", zlib.crc32(chunk_type + content))
        )

    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0))
    write_file(root / "a.xml", make_voc_xml([], (0, 0)))
    write_file(root / "a.jpg", b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", b""))


def write_oversized_json(root):
    with write_file(root / "big.json", '{"images": [').open("r+b") as file:
        file.truncate(5 << 30)


def write_nested_yaml_aliases(root):
    levels = "".join(f"l{level + 1}: &l{level + 1} [{', '.join([f'*l{level}'] * 9)}]\n" for level in range(9))
    write_file(root / "a.txt", "0 .5 .5 .1 .1"), write_file(root / "data.yaml", f"l0: &l0 cat\n{levels}names: *l9")


@pytest.mark.skipif(sys.platform != "linux", reason="requires the Linux semantics of RLIMIT_DATA")
@pytest.mark.parametrize(
    ("write_input", "message"),
    [
        (write_oversized_png, "over the limit of 250 megapixels"),
        (write_oversized_json, "big.json has 5,368,709,120 bytes"),
        (write_nested_yaml_aliases, "more than 32 YAML aliases"),
        (lambda root: write_file(root / "a.json", '{"images": [], "info": ' + "[" * 10**6), "a.json nests"),
        (
            lambda root: write_file(
                root / "a.xml", '<!DOCTYPE a [<!ENTITY e "cat">]>' + make_voc_xml([("&e;", [1, 1, 5, 5])])
            ),
            "XML entities",
        ),
    ],
)
def test_oversized_input_is_rejected_within_2_gb(tmp_path, write_input, message):
    write_noise_image(tmp_path / "a.jpg"), write_input(tmp_path)
    program = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)); import tercel.__main__"
    process = subprocess.run(
        [sys.executable, "-c", program, "check", tmp_path], capture_output=True, text=True, timeout=60
    )
    assert process.returncode == 1 and message in process.stdout and not process.stderr


def test_image_paths_cannot_escape_the_dataset_directory(tmp_path):
    external_path = write_noise_image(tmp_path / "private.jpg")
    for file_name in (str(external_path), "../private.jpg"):
        root = write_coco_dataset(tmp_path / "set", [], images=[{"id": 1, "file_name": file_name}])
        with pytest.raises(TercelError, match="which is not in"):
            Dataset.open(root)
