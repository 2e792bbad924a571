"""Compare tiled prediction on a mosaic with prediction per image, and measure memory on many images and a long video.

python benchmarks/large_inputs.py mosaic MODEL DATA [PREDICT_FLAGS...]    # DATA's images must have one size
python benchmarks/large_inputs.py memory
"""

import json
import subprocess
import sys
import tempfile
import time
from itertools import cycle, product
from pathlib import Path

import cv2
import hotcoco
import numpy as np
import psutil

import tercel

SIDE = 10_000


def run_predict(*arguments):
    """Run `tercel predict`, and return its CPU seconds and samples of its resident memory in megabytes."""
    child = psutil.Popen([sys.executable, "-m", "tercel", "predict", *map(str, arguments)], stdout=subprocess.DEVNULL)
    megabytes = []
    while child.poll() is None:
        megabytes.append(child.memory_info().rss >> 20)
        seconds = sum(child.cpu_times()[:2])
        time.sleep(0.05)
    if child.returncode:
        sys.exit(child.returncode)
    return seconds, megabytes


def write_mosaic(directory, data):
    """Write a mosaic that repeats the validation images, and their labels as a COCO file."""
    split = data["val"]
    height, width = split[0].size
    image, annotations = np.full((SIDE, SIDE, 3), split[0].image.mean((0, 1)), np.uint8), []
    cells = product(range(0, SIDE - height + 1, height), range(0, SIDE - width + 1, width))
    samples = []
    for (top, left), sample in zip(cells, cycle(split), strict=False):
        image[top : top + height, left : left + width] = sample.image
        samples.append((sample.image, sample.boxes, sample.labels))
        for (x1, y1, x2, y2), label in zip(sample.boxes.tolist(), sample.labels.tolist(), strict=True):
            box = [left + x1, top + y1, x2 - x1, y2 - y1]
            annotation = {"category_id": label, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": 1} | annotation)
    cv2.imwrite(str(directory / "mosaic.png"), image[..., ::-1])
    images = [{"id": 1, "file_name": "mosaic.png", "height": SIDE, "width": SIDE}]
    categories = [{"id": label, "name": name} for label, name in enumerate(data.classes)]
    ground_truth = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "truth.json").write_text(json.dumps(ground_truth))
    return samples


def compute_ap50(directory):
    """Return COCO's AP50 without a detection limit, to match the scoring of separate images."""
    ground_truth = hotcoco.COCO(str(directory / "truth.json"))
    labels = {category["name"]: category["id"] for category in ground_truth.dataset["categories"]}
    detections = json.loads((directory / "out/predictions.json").read_text())
    rows = np.array(
        [[1, *detection["bbox"], detection["score"], labels[detection["category_name"]]] for detection in detections]
    )
    evaluator = hotcoco.COCOeval(ground_truth, ground_truth.load_res(rows), "bbox")
    evaluator.params.max_dets = [len(rows)]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = np.asarray(evaluator.eval["precision"])[0, :, :, 0]
    return precision[precision > -1].mean()


def benchmark_mosaic(directory, model, data, *flags):
    samples = write_mosaic(directory, tercel.Dataset.open(data))
    height, width = samples[0][0].shape[:2]
    flags = flags or ("--slice-size", f"{width}x{height}")
    seconds, megabytes = run_predict(
        model, directory / "mosaic.png", "--out", directory / "out", "--threshold", 0.05, *flags
    )
    print(f"sliced: AP50 {compute_ap50(directory):.3f}, {max(megabytes)} MB, {seconds:.0f} s", flush=True)
    separate_scores = tercel.evaluate(model, samples)["box"]
    print(f"{len(samples)} separate images: AP50 {separate_scores['AP50']:.3f}")


def benchmark_memory(directory):
    model = tercel.Model(tercel.create_model("ppyoloe-tiny", 3, image_size=64)).save(directory / "model.safetensors")
    (directory / "images").mkdir()
    video = cv2.VideoWriter(str(directory / "video.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 25, (320, 240))
    pixels = cv2.resize(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8), (320, 240))
    for index in range(10_000):
        video.write(frame := np.roll(pixels, index, 1))
        cv2.imwrite(str(directory / f"images/{index}.jpg"), frame)
    video.release()
    for source in ("images", "video.mp4"):
        seconds, megabytes = run_predict(model, directory / source, "--out", directory / f"out-{source}")
        peaks = [int(part.max()) for part in np.array_split(megabytes, 8)]
        print(f"{source}: {seconds:.0f} s; MB in each eighth of the run: {peaks}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work_directory:
        {"mosaic": benchmark_mosaic, "memory": benchmark_memory}[sys.argv[1]](Path(work_directory), *sys.argv[2:])
