"""Builders of small datasets in the layouts that labeling tools write."""

import hashlib
import json

import numpy as np
from PIL import Image

from tercel import Dataset, masks

IMAGE_SIZE = 50, 100


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_noise_image(path, size=IMAGE_SIZE, orientation=None, **options):
    """Write a noise image that is seeded by `path`, so that all test images differ."""
    rng = np.random.default_rng(list("/".join(path.parts[-3:]).encode()))
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    return write_image(path, rng.integers(0, 256, (*size, 3), np.uint8), **options)


def write_image(path, pixels, palette=None, **options):
    image = Image.fromarray(pixels)
    if palette is not None:
        image.putpalette(np.array(palette, np.uint8).tobytes())
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def make_coco_document(annotations, images=None, categories=None, **extra_fields):
    """Return a COCO document. By default it has one image, a.jpg, and one class, cat."""
    return {
        "images": images or [{"id": 1, "file_name": "a.jpg", "height": IMAGE_SIZE[0], "width": IMAGE_SIZE[1]}],
        "annotations": [
            {"id": annotation_id, "image_id": 1, "category_id": 1} | annotation
            for annotation_id, annotation in enumerate(annotations, 1)
        ],
        "categories": categories or [{"id": 1, "name": "cat"}],
    } | extra_fields


def write_coco_dataset(root, annotations, **extra_fields):
    write_noise_image(root / "a.jpg")
    write_file(root / "labels.json", make_coco_document(annotations, **extra_fields))
    return root


def make_voc_xml(annotations, size=IMAGE_SIZE, head=""):
    """Return a VOC annotation. Each of `annotations` is (name, box) or (name, box, extra XML)."""
    object_xml = [
        f"<object><name>{name}</name>{''.join(extra_xml)}<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax>"
        f"<ymax>{y2}</ymax></bndbox></object>"
        for name, (x1, y1, x2, y2), *extra_xml in annotations
    ]
    size_xml = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    return f"<annotation>{head}{size_xml}{''.join(object_xml)}</annotation>"


def get_labeled_boxes(data, split="train", **settings):
    """Return (class name, box) of every instance in `split`."""
    data = data if isinstance(data, Dataset) else Dataset.open(data, **settings)
    annotations = data[split].annotations
    return [
        (data.classes[label], box.round(3).tolist())
        for label, box in zip(annotations.labels, annotations.boxes, strict=True)
    ]


def decode_instance_mask(data, index=0, split="train"):
    annotations, records = data[split].annotations, data[split].records
    return masks.decode_rle(annotations.get_rle(index, records[annotations.image_indices[index]].size))


def format_diagnostics(data):
    return "\n".join(map(str, data.diagnostics))


def hash_directory(root):
    return {path: path.is_file() and hashlib.sha1(path.read_bytes()).hexdigest() for path in root.rglob("*")}
