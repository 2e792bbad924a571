"""Time `tercel.score` against the objects per image: python benchmarks/score_scaling.py

Four 2048 × 2048 images hold objects of one class at a constant density. Each object has one jittered detection, and
there are half as many false ones. The figure is the minimum CPU time of three calls, reading both files included.
"""

import json
import logging
import tempfile
import time
from pathlib import Path

import numpy as np

import tercel
from tercel import masks

IMAGE_SIDE, IMAGE_COUNT = 2048, 4


def make_item(image_id, x, y, has_masks):
    item = {"image_id": image_id, "category_id": 1, "bbox": [x, y, 12, 12]}
    polygons = [[x, y, x + 12, y, x + 12, y + 12, x + 4, y + 12]]
    rle = masks.to_rle(polygons, (IMAGE_SIDE, IMAGE_SIDE))
    return item | ({"segmentation": rle | {"counts": rle["counts"].decode()}} if has_masks else {})


def measure_seconds(directory, object_count, has_masks):
    rng, extent, annotations, results = np.random.default_rng(0), 20 * object_count**0.5, [], []
    for image_id in range(IMAGE_COUNT):
        corners = rng.uniform(5, extent, (object_count, 2))
        detected = [*(corners + rng.normal(0, 1, corners.shape)), *rng.uniform(5, extent, (object_count // 2, 2))]
        annotations += [make_item(image_id, x, y, has_masks) for x, y in corners]
        results += [make_item(image_id, x, y, has_masks) | {"score": rng.random()} for x, y in detected]
    ground_truth = {
        "images": [
            {"id": id, "file_name": f"{id}.jpg", "height": IMAGE_SIDE, "width": IMAGE_SIDE} for id in range(IMAGE_COUNT)
        ],
        "annotations": [item | {"id": id} for id, item in enumerate(annotations, 1)],
        "categories": [{"id": 1, "name": "cell"}],
    }
    (directory / "gt.json").write_text(json.dumps(ground_truth))
    (directory / "results.json").write_text(json.dumps(results))
    durations = []
    for _ in range(3):
        start = time.process_time()
        scores = tercel.score(directory / "results.json", directory / "gt.json")
        durations.append(time.process_time() - start)
    return min(durations), scores["mask" if has_masks else "box"]["AP"]


if __name__ == "__main__":
    logging.getLogger("tercel").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for has_masks in (False, True):
            for object_count in (300, 3000):
                seconds, ap = measure_seconds(Path(temporary_directory), object_count, has_masks)
                print(f"{'masks and boxes' if has_masks else 'boxes'}, {object_count}: {seconds:.3f} s, AP {ap:.9f}")
