"""Score a short fine-tune with default settings: python benchmarks/fine_tuning.py DATA_ROOT [MODEL:DATA...]

Each model trains on 15 images at size 192. Each seed then trains those weights for 2 epochs on 75 images.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import tercel

CASES = {
    "ppyoloe-r18:bccd": ("box", "AP50", {}),
    "fasterrcnn-r18:bccd": ("box", "AP50", {}),
    "maskrcnn-r18:pennfudan": ("mask", "AP50", {}),
    "deeplabv3-r18:pennfudan": ("semantic", "mIoU", {"task": "semantic"}),
    "deeplabv3-r18:camvid": ("semantic", "mIoU", {"ignore": 11}),
}
VAL_IMAGE_COUNT = 34


def score_fine_tuning(case, options, directory):
    """Return the initial score, and the score of each seed's last weights."""
    (model, name), (output_type, metric, data_settings) = case.split(":"), CASES[case]
    path = options.root / name
    if data_settings.get("task") == "semantic":  # Merge the instance masks into foreground masks.
        path = tercel.convert(path, directory / "masks", to="masks").path
        for mask_path in path.glob("instance_masks/*/*.png"):
            Image.fromarray(np.minimum(Image.open(mask_path), 1).astype(np.uint8)).save(mask_path)
    dataset = tercel.Dataset.open(path, **data_settings)
    order = np.random.default_rng(0).permutation(len(dataset["train"]))

    def train_and_score(image_count, run_name, **settings):
        data = {"train": dataset["train"][order[:image_count]], "val": dataset["val"][:VAL_IMAGE_COUNT]}
        run = tercel.train(data, model=model, image_size=192, val=False, out=directory / run_name, **settings)
        return tercel.evaluate(run.path / "last.safetensors", data, split="val")[output_type][metric]

    initial_score = train_and_score(15, "initial", epochs=options.initial_epochs)
    settings = {"weights": directory / "initial", "epochs": 2}
    return initial_score, [train_and_score(75, str(seed), seed=seed, **settings) for seed in range(options.seeds)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--initial-epochs", type=int, default=15)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("tercel").setLevel(logging.ERROR)
    for case in options.cases:
        with tempfile.TemporaryDirectory() as directory:
            initial_score, scores = score_fine_tuning(case, options, Path(directory))
        (model, name), (output_type, metric, _) = case.split(":"), CASES[case]
        score_text = ", ".join(f"{score:.3f}" for score in scores)
        print(f"| `{model}` | {name} | {output_type} {metric} | {initial_score:.3f} | {score_text} |", flush=True)
