"""Time reading a COCO file of train2017's size, against pycocotools: python benchmarks/read_coco.py [FRACTION ...]

It generates each fraction of 118,000 images and 860,000 polygons, and runs each reader in a new process. Memory is
the growth of the peak resident size after imports. Tercel's label time includes listing the files, finding each
image's file and repairing the boxes. The images are 80×60, so their check shows the cost per file, not per pixel.
"""

import contextlib
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

IMAGES, POLYGONS = 118_000, 860_000


def write_data(root, images, polygons):
    rng = np.random.default_rng(0)
    (root / "train2017").mkdir(parents=True)
    Image.fromarray(rng.integers(0, 256, (60, 80, 3), np.uint8)).save(jpeg_buffer := io.BytesIO(), "JPEG")
    shapes = []
    for count in rng.integers(4, 58, 1000):  # COCO's polygons have about 30 points, and its file about 450 MB
        points = (rng.uniform(10, 30, 2) + rng.uniform(0, 29, (count, 2))).round(3)
        box = [*points.min(0), *np.ptp(points, 0).round(2)]
        shapes.append(
            json.dumps(
                {"segmentation": [points.ravel().tolist()], "area": rng.random() * 400, "bbox": box}, separators=",:"
            )[:-1]
        )
    with (root / "instances_train2017.json").open("w") as file:
        image_records = [
            {
                "license": 1,
                "file_name": f"{id:012}.jpg",
                "height": 60,
                "width": 80,
                "date_captured": "2013-11-14 17:02:52",
                "id": id,
            }
            for id in range(images)
        ]
        categories = [{"id": id, "name": f"class {id}"} for id in range(80)]
        file.write(
            json.dumps({"info": {}, "images": image_records, "categories": categories})[:-1] + ',"annotations":['
        )
        for id, image_id in enumerate(rng.integers(images, size=polygons).tolist()):
            other_fields = f'"iscrowd":0,"image_id":{image_id},"category_id":{id % 80},"id":{id + 1}'
            file.write(f"{',' * bool(id)}{shapes[id % 1000]},{other_fields}}}")
        file.write("]}")
    for record in image_records:
        (root / "train2017" / record["file_name"]).write_bytes(jpeg_buffer.getvalue())


def measure_reader(reader, root):
    from pycocotools.coco import COCO

    from tercel.config import DataConfig
    from tercel.data.dataset import Dataset

    def get_peak_megabytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    initial_megabytes, start, images = get_peak_megabytes(), time.perf_counter(), 0
    if reader == "pycocotools":
        with contextlib.redirect_stdout(io.StringIO()):
            dataset = COCO(root / "instances_train2017.json")
        objects = len(dataset.anns)
    else:
        dataset = Dataset.read(root, DataConfig())
        objects, images = dataset["train"].object_count, dataset.seconds["images"]
    seconds = time.perf_counter() - start - images
    print(
        f"  {reader}: {objects:,} objects in {seconds:.2f} s and {get_peak_megabytes() - initial_megabytes:.0f} MB",
        f"; images {images:.1f} s" * bool(images),
        sep="",
        flush=True,
    )
    os._exit(0)


def main(fractions):
    for fraction in fractions:
        with tempfile.TemporaryDirectory() as work_directory:
            root = Path(work_directory) / "coco"
            write_data(root, int(IMAGES * fraction), int(POLYGONS * fraction))
            os.sync()  # or the first reader would compete with the writing
            print(
                f"{fraction:g} of train2017, {(root / 'instances_train2017.json').stat().st_size / 1e6:.0f} MB:",
                flush=True,
            )
            for reader in ("tercel", "pycocotools", "tercel, images cached"):
                subprocess.run(
                    [sys.executable, __file__, "--measure", reader, root],
                    env=os.environ | {"TERCEL_CACHE": work_directory},
                    check=True,
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure_reader(sys.argv[2], Path(sys.argv[3]))
    main([float(fraction) for fraction in sys.argv[1:]] or [0.1, 1])
