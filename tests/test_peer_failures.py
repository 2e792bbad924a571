"""End-to-end regression tests for five configurations that fail in other toolkits."""

import math
import subprocess

import numpy as np
import pytest
import torch
from support.runs import StepCallback, generate_items, read_records, start_python

import tercel
from tercel import TercelError

LOSS_AND_METRIC_NAMES = {
    *("rpn_class", "rpn_box", "rcnn_class", "rcnn_box", "mask"),
    *("rpn_accuracy", "rpn_l1", "rcnn_accuracy", "rcnn_l1", "mask_accuracy", "mask_foreground_accuracy"),
}


def test_mask_rcnn_trains_with_bf16_workers_ranks_clipping_and_warmup(scenes, tmp_path):
    settings = {"optimizer": "sgd", "lr": 0.01, "warmup_factor": 0.001, "warmup_steps": 1600, "clip_value": 1.0}
    settings |= {"model": "maskrcnn-tiny", "image_size": 64, "batch_size": 4, "epochs": 6, "log_interval": 1}
    with pytest.raises(KeyboardInterrupt):
        tercel.train(
            scenes,
            precision="bf16",
            workers=3,
            device="cpu,cpu",
            callbacks=[StepCallback(22)],
            out=tmp_path,
            **settings,
        )
    step_records = [record for record in read_records(tmp_path) if "loss" in record]
    assert [step_records[index]["lr"] for index in (0, 10, 20)] == pytest.approx([1e-5, 7.24375e-5, 1.34875e-4])
    assert all(math.isfinite(record[name]) for record in step_records for name in LOSS_AND_METRIC_NAMES)

    run = tercel.train(resume=tmp_path, device="cpu")  # with a different world size
    assert [record["step"] for record in read_records(run) if "loss" in record] == list(range(1, 25))
    assert run.scores.keys() >= {"box", "mask"}


def test_four_ranks_train_on_extreme_aspect_ratios_and_empty_images(tmp_path):
    rng = np.random.default_rng(0)
    boxes_by_size = {
        (12, 600): [[100, 2, 140, 10]],
        (70, 70): [],
        (200, 90): [[5, 5, 60, 90]] * 9,
        (1, 1): [[0, 0, 1, 1]],
    }
    items = [
        (rng.integers(0, 256, (*size, 3), np.uint8), boxes, [0] * len(boxes)) for size, boxes in boxes_by_size.items()
    ]
    data = tercel.Dataset.open({"train": items, "val": items[:3]})
    run = tercel.train(data, model="fasterrcnn-tiny", epochs=2, batch_size=4, device=["cpu"] * 4, out=tmp_path)
    assert [math.isfinite(record["loss"]) for record in read_records(run) if "loss" in record] == [True, True]
    assert "Skipped" not in (tmp_path / "train.log").read_text() and run.scores["box"]["AP"] is not None


SCRIPT = """
import os, shutil, sys
from pathlib import Path
import torch, tercel

def raise_fork_error():
    raise OSError("fork is unavailable")

os.fork = raise_fork_error
data = shutil.copytree(sys.argv[1], "data")
settings = dict(model="maskrcnn-tiny", image_size=64, epochs=3, batch_size=16, workers=4)
run = tercel.train(data, **settings)
print("AP" in tercel.evaluate(run, data)["mask"], tercel.predict(run, "data/val").images)

class CorruptImageCallback(tercel.Callback):
    def on_epoch_end(self, status):
        min(Path("data/train").iterdir()).write_bytes(b"corrupt")

try:
    tercel.train(data, callbacks=[CorruptImageCallback()], **settings)
except tercel.TercelError as error:
    print(error)
"""


def test_single_batch_script_runs_without_main_guard_or_fork(scenes, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    output = start_python("script.py", scenes, cwd=tmp_path, stdout=subprocess.PIPE).communicate()[0].splitlines()
    assert output[0] == "True 6" and min((scenes / "train").iterdir()).name in output[1]
    assert [record["step"] for record in read_records(tmp_path / "runs/maskrcnn-tiny") if "loss" in record] == [1, 2, 3]


def test_deeplab_r101_trains_with_auxiliary_head_on_onednn(tmp_path):
    rng = np.random.default_rng(0)
    items = [(rng.integers(0, 256, (50, 60, 3), np.uint8), rng.integers(0, 3, (50, 60))) for _ in range(3)]
    assert torch.backends.mkldnn.enabled
    settings = {"weights": "none", "image_size": 64, "epochs": 1, "batch_size": 2, "log_interval": 1, "val": False}
    run = tercel.train(items, model="deeplabv3-r101", device="cpu", out=tmp_path, **settings)
    assert [0 < record["aux"] < 100 and 0 < record["pixel"] < 100 for record in read_records(run)] == [True, True]


def test_custom_training_loop_on_arrays_converges():
    data = tercel.Dataset.open(list(generate_items()), classes=["dark", "bright"])
    network = tercel.create_model("fasterrcnn-tiny", classes=data.classes, image_size=64)
    optimizer = torch.optim.AdamW(network.parameters(), 2e-3)
    loader = tercel.Loader(data["train"], batch_size=3, transform=tercel.Augment(network.framing))
    for _ in range(30):
        for batch in loader:
            optimizer.zero_grad()
            network(batch.to("cpu")).total.backward()
            optimizer.step()
    scores = tercel.evaluate(network, data)["box"]
    assert scores["AP50"] > 0.5 and scores["per_class"]["dark"] is None
    with pytest.raises(TercelError, match=r"\(N, 4\)"):
        tercel.Loader([(np.zeros((9, 9, 3), np.uint8), np.zeros((4, 2)), [0, 0])], batch_size=1)
