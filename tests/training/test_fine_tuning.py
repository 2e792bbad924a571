"""The defaults for fine-tuning, and the recomputation of BatchNorm statistics."""

from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

import tercel
from tercel.config import DeviceConfig
from tercel.runtime.device import DeviceContext
from tercel.training import precise_bn

SETTINGS = {"model": "ppyoloe-tiny", "image_size": 64, "epochs": 1, "batch_size": 4, "val": False}


def test_statistics_are_the_mean_over_the_batches():
    norm, inputs = torch.nn.BatchNorm2d(3), torch.randn(5, 4, 3, 6, 6) * 3 + 7
    norm.running_mean.fill_(100)
    batches = [SimpleNamespace(to=images.to) for images in inputs]
    context = DeviceContext.from_config(DeviceConfig(device="cpu", precision="fp32"))
    precise_bn.recompute_batch_norm_statistics(norm, batches, context)
    assert_close(norm.running_mean, inputs.mean((0, 1, 3, 4)))
    assert_close(norm.running_var, inputs.var((1, 3, 4)).mean(0))
    assert (norm.momentum, norm.num_batches_tracked) == (0.1, 0)


@pytest.mark.parametrize("ema_decay", [0.9998, 0])
def test_a_short_run_saves_recomputed_statistics_and_unchanged_parameters(scenes, tmp_path, monkeypatch, ema_decay):
    recomputed_state = load_file(
        tercel.train(scenes, out=tmp_path / "a", ema_decay=ema_decay, **SETTINGS).path / "best.safetensors"
    )
    monkeypatch.setattr(precise_bn, "MAX_RUN_STEPS", 0)
    running_state = load_file(
        tercel.train(scenes, out=tmp_path / "b", ema_decay=ema_decay, **SETTINGS).path / "best.safetensors"
    )
    changed_names = {name for name in running_state if not torch.equal(running_state[name], recomputed_state[name])}
    assert changed_names == {name for name in running_state if name.endswith(("running_mean", "running_var"))} != set()


def test_fine_tuning_lowers_the_learning_rate_and_skips_static_assignment(scenes, tmp_path):
    initial_run = tercel.train(scenes, out=tmp_path / "initial", **SETTINGS)
    fine_tuned_run = tercel.train(scenes, out=tmp_path / "fine_tuned", weights=initial_run.path, **SETTINGS)
    initial_config, fine_tuned_config = (
        yaml.safe_load((run.path / "config.yaml").read_text()) for run in (initial_run, fine_tuned_run)
    )
    assert (
        fine_tuned_config["lr"] < initial_config["lr"] / 2
        and fine_tuned_config["warmup_steps"] >= initial_config["warmup_steps"]
    )
    assert (
        fine_tuned_config["architecture"]["static_share"] == 0 and "static_share" not in initial_config["architecture"]
    )
