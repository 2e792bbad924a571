"""Inject errors into a copy of a dataset's boxes, and count how many rank high among the likely label errors.

python benchmarks/label_errors.py inject DATA COPY
tercel train COPY --out RUN && tercel report RUN --split train
python benchmarks/label_errors.py count COPY train RUN/label_errors-train.json
"""

import json
import sys
from pathlib import Path

import numpy as np
from hotcoco.mask import bbox_iou

import tercel

ERROR_FRACTION = 0.05


def corrupt_annotation(annotation, error_type, image, class_count, rng):
    if error_type == "relabelled":
        annotation["category_id"] = int(
            rng.choice([n for n in range(1, class_count + 1) if n != annotation["category_id"]])
        )
    elif error_type == "moved":  # by 30 to 70% of its size, in any direction that keeps most of it in the image
        corner, size = np.reshape(annotation["bbox"], (2, 2))
        for _ in range(100):
            angle = rng.uniform(0, 2 * np.pi)
            moved = corner + size * rng.uniform(0.3, 0.7) * np.array([np.cos(angle), np.sin(angle)])
            if (moved > -0.1 * size).all() and (moved + 0.9 * size < [image["width"], image["height"]]).all():
                break
        annotation["bbox"] = [*moved.tolist(), *size.tolist()]


def inject_errors(data, copy_directory, seed=0):
    dataset, rng, injected = tercel.Dataset.open(data, task="detection"), np.random.default_rng(int(seed)), {}
    error_types = ["dropped", "moved", "relabelled"][: 2 + (len(dataset.classes) > 1)]
    categories = [{"id": index, "name": name} for index, name in enumerate(dataset.classes, 1)]
    for name, split in dataset.items():
        Path(copy_directory, name).mkdir(parents=True)
        images, annotations, objects = [], [], split.annotations
        for index, record in enumerate(split.records):
            file = f"{name}/{index}{Path(record.name).suffix}"
            Path(copy_directory, file).write_bytes(split.read_image_bytes(index))
            images.append({"id": index, "file_name": file, "height": record.size[0], "width": record.size[1]})
        selected = rng.permutation(len(objects))[: round(ERROR_FRACTION * len(objects))].tolist()
        for index, (image_index, label, (x1, y1, x2, y2)) in enumerate(
            zip(objects.image_indices.tolist(), objects.labels.tolist(), objects.boxes.tolist(), strict=True)
        ):
            item = {
                "id": index + 1,
                "image_id": image_index,
                "category_id": label + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            error_type = error_types[selected.index(index) % len(error_types)] if index in selected else None
            if error_type:
                error = {
                    "error_type": error_type,
                    "image": images[image_index]["file_name"],
                    "original_box": item["bbox"],
                }
                corrupt_annotation(item, error_type, images[image_index], len(categories), rng)
                injected.setdefault(name, []).append(error | {"corrupted_box": item["bbox"]})
            if error_type != "dropped":
                annotations.append(item)
        content = {"images": images, "annotations": annotations, "categories": categories}
        Path(copy_directory, f"{name}.json").write_text(json.dumps(content))
    Path(f"{copy_directory}.injected.json").write_text(json.dumps(injected))


def matches_error(issue, error):
    """Return whether `issue` predicts the original box of `error`, or flags its corrupted label."""

    def has_overlap(part, box, min_iou):
        if not issue[part]:
            return False
        x1, y1, x2, y2 = issue[part]["box"]
        return bbox_iou(np.array([[x1, y1, x2 - x1, y2 - y1]]), np.array([box]), [False])[0, 0] >= min_iou

    return issue["image"] == error["image"] and (
        has_overlap("predicted", error["original_box"], 0.5)
        or (error["error_type"] != "dropped" and has_overlap("label", error["corrupted_box"], 0.8))
    )


def count_detected_errors(copy_directory, split, issues_path):
    injected = json.loads(Path(f"{copy_directory}.injected.json").read_text())[split]
    top_issues = json.loads(Path(issues_path).read_text(encoding="utf-8"))["errors"][: 2 * len(injected)]
    outcomes = [(error["error_type"], any(matches_error(issue, error) for issue in top_issues)) for error in injected]
    for error_type in [*sorted(dict(outcomes)), "all"]:
        selected_outcomes = [is_detected for name, is_detected in outcomes if error_type in (name, "all")]
        print(
            f"{error_type}: {sum(selected_outcomes)} of {len(selected_outcomes)} ({np.mean(selected_outcomes):.0%})",
            end="\n" if error_type == "all" else "; ",
        )


if __name__ == "__main__":
    {"inject": inject_errors, "count": count_detected_errors}[sys.argv[1]](*sys.argv[2:])
