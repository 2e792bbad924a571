"""The YOLO11s worker of run.py. It runs in an environment that has Ultralytics."""

import itertools
import json
import os
import sys
from pathlib import Path

import torch
from rounds import HAS_GPU, RoundTimer

work_directory = json.loads(sys.argv[1])["work_directory"]
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": work_directory}
torch.set_num_threads = lambda _: None  # Ultralytics would otherwise leave one core unused.

from ultralytics import YOLO  # noqa: E402
from ultralytics.data import utils  # noqa: E402
from ultralytics.engine import trainer  # noqa: E402


def time_training(timer, job):
    """Time its loop without mosaics or jitter, like Tercel's. Two checks are disabled because they download files."""
    utils.check_font, trainer.check_amp = (lambda *_: None), (lambda *_: HAS_GPU)
    settings = Path(work_directory) / "yolo.yaml"
    settings.write_text(json.dumps({"path": job.data, "train": "images/train", "val": "images/train", "nc": 80}))
    model = YOLO("yolo11s.yaml")
    model.add_callback("on_train_batch_end", timer.record_step)
    no_augmentation = dict.fromkeys(["mosaic", "scale", "translate", "hsv_h", "hsv_s", "hsv_v"], 0.0)
    disabled_options = dict.fromkeys(["val", "plots", "save", "pretrained", "deterministic"], False)
    model.train(
        data=settings,
        epochs=1000,
        imgsz=job.size[0],
        batch=job.batch,
        project=work_directory,
        **no_augmentation,
        **disabled_options,
    )


def time_prediction(timer, job):
    model, paths = YOLO("yolo11s.yaml"), itertools.cycle(sorted(Path(job.data).glob("train/*.jpg")))

    def run_step():
        predictions = model.predict(list(itertools.islice(paths, job.batch)), batch=job.batch, verbose=False)
        return [item.boxes.cpu() for item in predictions]

    timer.repeat_step(run_step)


if __name__ == "__main__":
    if HAS_GPU:
        torch.cuda.init()
    timer = RoundTimer()
    {"train": time_training, "predict": time_prediction}[timer.job.work](timer, timer.job)
