"""Time training on rotated 12-megapixel images and on downscaled copies: python benchmarks/large_photos.py

It prints the median epoch time from the second epoch on, including validation and saving, and the difference between
the two datasets' pixels and boxes after resizing.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import tercel
from tercel import masks
from tercel.data.synthetic import CLASSES, draw_scene

COUNTS = {"train": 16, "val": 4}
LARGE, SMALL = (4000, 3000), (683, 512)


def write_data(root, size, rotated):
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[274] = 6 if rotated else 1
    for split, count in COUNTS.items():
        (root / split).mkdir(parents=True)
        images, annotations = [], []
        for index in range(count):
            scene, objects = draw_scene(rng)
            pixels = cv2.resize(scene, size[::-1])
            Image.fromarray(np.rot90(pixels) if rotated else pixels).save(
                root / f"{split}/{index}.jpg", quality=92, exif=exif
            )
            images.append({"id": index, "file_name": f"{index}.jpg", "height": size[0], "width": size[1]})
            for label, shape in objects:
                low, high = np.reshape(masks.measure_rle(shape)[0], (2, 2)) * np.divide(size, scene.shape[:2])[::-1]
                annotations.append({"image_id": index, "category_id": label, "bbox": [*low, *(high - low)]})
        categories = [{"id": id, "name": name} for id, name in enumerate(CLASSES)]
        (root / f"{split}.json").write_text(
            json.dumps({"images": images, "annotations": annotations, "categories": categories})
        )
    return root


class EpochTimer(tercel.Callback):
    def __init__(self):
        self.times = []

    def on_epoch_end(self, status):
        self.times.append(time.perf_counter())


def main():
    seconds, batches = {}, []
    with tempfile.TemporaryDirectory() as work_directory:
        for name, size in (("downscaled", SMALL), ("12 megapixels", LARGE)):
            data, timer = write_data(Path(work_directory) / name, size, size == LARGE), EpochTimer()
            run = tercel.train(
                data, model="fasterrcnn-r18", weights="none", epochs=4, out=f"{data} run", callbacks=[timer]
            )
            seconds[name] = statistics.median(np.diff(timer.times))
            transform = tercel.Augment(tercel.load(run).spec.framing, "none")
            batches.append(next(iter(tercel.Loader(tercel.Dataset.open(data)["val"], 4, transform=transform))))
    print(", ".join(f"{name}: {value:.2f} s per epoch" for name, value in seconds.items()))
    pixels, boxes = (
        (batches[0].images.float() - batches[1].images).abs().mean(),
        (batches[0].boxes - batches[1].boxes).abs().max(),
    )
    print(f"Pixels differ by {pixels:.2f} of 255 on average, and boxes by {boxes:.2f} pixels at most.")


if __name__ == "__main__":
    main()
