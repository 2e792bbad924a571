"""Convergence tests of each model family. Each test runs for minutes."""

import json
import subprocess
import sys

import pytest

import tercel
from tercel.data.synthetic import write_scenes

pytestmark = pytest.mark.slow


def test_demo_reaches_the_expected_mask_ap(tmp_path):
    command = [sys.executable, "-m", "tercel", "demo", "--out", tmp_path, "--json"]
    assert json.loads(subprocess.check_output(command))["mask"]["AP50"] >= 0.6
    assert len(list((tmp_path / "predictions").glob("*.jpg"))) == 40


def test_ppyoloeplus_s_overfits_eight_images_from_random_weights(tmp_path):
    data = write_scenes(tmp_path / "data", {"train": 8})
    settings = {"image_size": 128, "epochs": 100, "augment": "none", "val": False}
    run = tercel.train(data, model="ppyoloeplus-s", weights="none", out=tmp_path / "run", **settings)
    assert tercel.evaluate(run, data, split="train")["box"]["AP50"] >= 0.95


@pytest.mark.parametrize("preset_name", ["deeplabv3-tiny", "deeplabv3plus-tiny"])
def test_deeplab_overfits_eight_images(tmp_path, preset_name):
    tercel.convert(write_scenes(tmp_path / "synthetic", {"train": 8}), tmp_path / "data", to="masks")
    run = tercel.train(
        tmp_path / "data", model=preset_name, epochs=60, augment="none", image_size=160, val=False, out=tmp_path / "run"
    )
    assert tercel.evaluate(run, tmp_path / "data", split="train")["semantic"]["mIoU"] >= 0.7
