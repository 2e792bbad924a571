"""A small synthetic dataset of overlapping shapes, in COCO format."""

from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tercel import masks
from tercel.utils.file_io import create_directory

CLASSES = ("disc", "square", "triangle")
SIZE = 128, 160
_VERTEX_COUNTS = (40, 4, 3)


def draw_scene(
    rng: np.random.Generator, size: masks.Size = SIZE
) -> tuple[NDArray[np.uint8], list[tuple[int, masks.Rle]]]:
    """Return a random image of `size`, and the label and visible mask of each shape in it."""
    image = cv2.resize(rng.integers(10, 110, (4, 5, 3), np.uint8), SIZE[::-1], interpolation=cv2.INTER_CUBIC)
    id_map = np.zeros(SIZE, np.uint8)
    labels = rng.integers(len(CLASSES), size=rng.integers(1, 5))
    for instance_id, label in enumerate(labels, 1):
        radius = rng.uniform(14, 30)
        center = rng.uniform(radius * 0.7, np.array(SIZE[::-1]) - radius * 0.7)
        angles = np.linspace(0, 2 * np.pi, _VERTEX_COUNTS[label], endpoint=False) + rng.uniform(0, 2 * np.pi)
        vertices = (center + radius * np.stack([np.cos(angles), np.sin(angles)], 1)).round().astype(np.int32)
        mask = cv2.fillPoly(np.zeros(SIZE, np.uint8), [vertices], (1,)) > 0
        occluded_fractions = (mask[id_map == other_id].mean() for other_id in np.unique(id_map)[1:])
        if (id_map[mask] > 0).mean() < 0.2 and all(fraction < 0.25 for fraction in occluded_fractions):
            id_map[mask], image[mask] = instance_id, rng.integers(110, 256, 3)
    image = (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8)
    if size != SIZE:
        image = cv2.resize(image, size[::-1])
        id_map = cv2.resize(id_map, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return image, [(int(labels[instance_id - 1]), rle) for instance_id, rle in masks.encode_id_map(id_map).items()]


def write_scenes(
    root: Path, counts: dict[str, int], seed: int = 0, size: masks.Size = SIZE, suffix: str = ".png"
) -> Path:
    """Write `root/SPLIT/N.png` and `root/SPLIT.json` with `counts[SPLIT]` images per split, and return `root`."""
    rng = np.random.default_rng(seed)
    categories = [{"id": category_id, "name": file_name} for category_id, file_name in enumerate(CLASSES, 1)]
    for split, image_count in counts.items():
        create_directory(root / split)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id in range(1, image_count + 1):
            image, instances = draw_scene(rng, size)
            file_name = f"{split}/{image_id:04}{suffix}"
            Image.fromarray(image).save(root / file_name, compress_level=1)
            images.append({"id": image_id, "file_name": file_name, "height": size[0], "width": size[1]})
            for label, rle in instances:
                (x1, y1, x2, y2), area = masks.measure_rle(rle)
                fields = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1, "iscrowd": 0}
                annotations.append(fields | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": area, "segmentation": rle})
        coco_document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        (root / f"{split}.json").write_bytes(msgspec.json.encode(coco_document))
    return root
