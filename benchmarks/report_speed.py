"""Time the report on synthetic predictions: python benchmarks/report_speed.py TASK IMAGES OUT

There are 80 classes, about 7 objects per image as in COCO, and about 100 detections per image, which is the limit.
"""

import sys
import time
from pathlib import Path

import numpy as np

from tercel.evaluation.evaluator import DatasetEvaluator
from tercel.reports.model_report import ReportInput, get_report_paths, write_report

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.simulated import make_dataset, simulate_label_maps, simulate_objects


def main(task, image_count, output_directory):
    rng, classes, output_directory = (
        np.random.default_rng(0),
        [f"class {index}" for index in range(80)],
        Path(output_directory),
    )
    if task == "semantic":
        simulated = simulate_label_maps(rng, int(image_count), classes)
    else:
        simulated = simulate_objects(rng, int(image_count), classes, max_objects=14, max_false_positives=180, task=task)
    output_directory.mkdir(parents=True, exist_ok=True)
    start = time.process_time()
    simulated.save(output_directory / "validation.npz")
    evaluator = DatasetEvaluator.load(output_directory / "validation.npz", simulated.ground_truth)
    report = write_report(
        ReportInput(task, "synthetic", make_dataset(evaluator), evaluator, "the val split"),
        *get_report_paths(output_directory),
    )
    sizes = ", ".join(f"{path.name} {path.stat().st_size / 1e6:.1f} MB" for path in sorted(output_directory.iterdir()))
    print(f"{task}, {image_count} images: {time.process_time() - start:.1f} CPU seconds; {sizes}; {report.intervals}")


if __name__ == "__main__":
    main(*sys.argv[1:])
