import copy
import json

import numpy as np
import pytest
import torch
from support.batches import make_random_batch, make_step, perturb_parameters
from support.runs import TINY_SETTINGS, StepCallback, inject_out_of_memory, read_records, read_weights
from torch.testing import assert_close

import tercel
from tercel import Augment, Callback, Sample
from tercel.config import ResizeConfig, TrainConfig
from tercel.data.transforms.augment import SampleRNG
from tercel.errors import NumericalError, ResourceError
from tercel.models.passes.fuse import fuse_network
from tercel.training import trainer
from tercel.training.pruning import MagnitudePruner
from tercel.training.validation import BestCheckpoint


@pytest.mark.parametrize("layers", ["all", "pointwise"])
def test_best_and_last_weights_have_the_target_sparsity(scenes, tmp_path, layers):
    run = tercel.train(scenes, epochs=3, val_interval=1, prune=0.75, prune_layers=layers, out=tmp_path, **TINY_SETTINGS)
    for checkpoint_name in ("best", "last"):
        sparsities = {
            name: (value == 0).float().mean()
            for name, value in read_weights(run, checkpoint_name).items()
            if value.ndim > 1
        }
        pruned_names = [name for name in sparsities if layers == "all" or read_weights(run)[name].shape[2:] == (1, 1)]
        assert pruned_names and sparsities == pytest.approx(
            {name: 0.75 * (name in pruned_names) for name in sparsities}, abs=0.002
        )


def test_pruning_removes_the_smallest_weights_on_a_cubic_schedule():
    step = make_step("fasterrcnn-tiny", prune=0.75)
    pruner = MagnitudePruner(TrainConfig(prune=0.75, prune_during=(0.1, 0.6)), 1000, step.update)
    assert [pruner.get_sparsity(index) for index in (99, 100, 350, 600)] == pytest.approx(
        [0, 0.15, 0.15 + 0.6 * 7 / 8, 0.75]
    )
    weight = step.network.box_head.layers[0].weight
    initial_magnitudes = weight.detach().abs()
    pruner.prune_weights(600)
    assert initial_magnitudes[weight == 0].max() <= initial_magnitudes[weight != 0].min()


def test_best_checkpoint_and_early_stopping_ignore_partially_pruned_weights():
    best_checkpoint, history = BestCheckpoint(), []
    for step, (score, is_fully_pruned) in enumerate([(0.9, False), (0.5, True), (0.4, True), (0.5, True), (0.6, True)]):
        best_checkpoint = best_checkpoint.merge_result(
            BestCheckpoint({"box": {"AP": score}}, step, is_fully_pruned=is_fully_pruned)
        )
        history.append((best_checkpoint.step, best_checkpoint.plateau_length))
    assert history == [(0, 0), (1, 0), (1, 1), (3, 2), (4, 0)]


def test_early_stopping_persists_after_resume(scenes, tmp_path):
    settings = {"lr": 1e-12, "freeze_backbone": True, "ema_decay": 0}
    run = tercel.train(scenes, epochs=9, val_interval=1, patience=2, out=tmp_path, **settings, **TINY_SETTINGS)
    tercel.train(resume=run)
    assert [record["epoch"] for record in read_records(run) if "box" in record] == [1, 2, 3]


@pytest.mark.parametrize("name", ["fasterrcnn-tiny", "ppyoloeplus-s"])
def test_frozen_backbone_keeps_its_weights_and_statistics(name):
    step = make_step(name, freeze_backbone=True)
    initial_state = copy.deepcopy(step.network.state_dict())
    step(make_random_batch(), 1e-2)
    changed_modules = {
        name.split(".")[0] for name, value in step.network.state_dict().items() if not value.equal(initial_state[name])
    }
    assert changed_modules and "backbone" not in changed_modules


@pytest.mark.parametrize("name", ["maskrcnn-tiny", "ppyoloe-tiny", "deeplabv3-tiny"])
def test_group_norm_has_no_batch_statistics_and_fusion_preserves_losses(name):
    network = perturb_parameters(tercel.create_model(name, 3, group_norm=True))
    assert not any("running" in key for key in network.state_dict())
    losses = []
    for variant in (network.eval(), fuse_network(network)):
        torch.manual_seed(0)
        losses.append(variant(make_random_batch(((64, 64), 2))).losses)
    assert_close(*losses, atol=1e-3, rtol=1e-3)


def test_validation_loss_is_the_cross_entropy_of_all_validation_pixels(tmp_path):
    rng = np.random.default_rng(0)
    items = [(rng.integers(0, 256, (64, 64, 3), np.uint8), rng.integers(-index, 3, (64, 64))) for index in range(6)]
    settings = {"model": "deeplabv3-tiny", "image_size": 64, "precision": "fp32", "architecture": {"aux_weight": 0}}
    run = tercel.train({"train": items[:3], "val": items[3:]}, epochs=1, val_loss=True, out=tmp_path, **settings)
    batch = next(iter(tercel.Loader(items[3:], 3)))
    logits = tercel.load(run).network.eval().predict(batch).semantic_logits
    expected = torch.nn.functional.cross_entropy(logits, batch.label_map.long(), ignore_index=-1)
    assert read_records(run)[-1]["val_loss"] == pytest.approx(float(expected), rel=1e-3)


def test_mixup_blends_the_pixels_and_keeps_both_images_objects():
    def make_uniform_sample(value, label, width):
        box = np.float32([[4, 4, 20, 30]])
        image = np.full((64, width, 3), value, np.uint8)
        return Sample(image=image, boxes=box, labels=np.array([label]), crowd=np.zeros(1, bool))

    mixed_sample = Augment(ResizeConfig(mode="fit", size=64), "none", mixup=1)(
        make_uniform_sample(0, 0, 96), SampleRNG([0], 0, [make_uniform_sample(200, 1, 64)])
    )
    assert mixed_sample.labels.tolist() == [0, 1] and mixed_sample.size == (64, 96)
    assert (
        80 <= mixed_sample.image[:, :64].min() == mixed_sample.image.max() <= 120
        and not mixed_sample.image[:, 64:].any()
    )


def test_final_epochs_have_no_mixup(scenes, tmp_path, monkeypatch):
    blend_calls, counts_by_epoch, blend_samples = [], [], tercel.data.transforms.functional.blend_samples
    monkeypatch.setattr(
        tercel.data.transforms.functional, "blend_samples", lambda *args: blend_calls.append(1) or blend_samples(*args)
    )

    class BlendCounter(Callback):
        def on_epoch_end(self, status):
            counts_by_epoch.append(len(blend_calls))

    tercel.train(
        scenes,
        epochs=3,
        mixup=1,
        no_mixup_epochs=1,
        val=False,
        callbacks=[BlendCounter()],
        out=tmp_path,
        **TINY_SETTINGS,
    )
    assert counts_by_epoch == [16, 32, 32]


def test_out_of_memory_recovery_equals_gradient_accumulation():
    network = tercel.create_model("ppyoloe-tiny", 3)
    retried_step, accumulated_step = (
        make_step("ppyoloe-tiny", network=copy.deepcopy(network), accumulate=count) for count in (1, 4)
    )
    calls = []  # The second attempt fails in its second micro-batch, after accumulating gradients.
    inject_out_of_memory(retried_step.network, lambda batch: calls.append(len(batch)) or len(calls) in (1, 3))
    for step in (retried_step, accumulated_step):
        step(make_random_batch(*[((64, 64), 2)] * 4), 1e-2)
    assert calls == [4, 2, 2, 1, 1, 1, 1]
    assert_close(retried_step.update.parameters.values, accumulated_step.update.parameters.values, atol=0, rtol=0)


def test_out_of_memory_with_one_image_reports_the_remedy(scenes, tmp_path, monkeypatch):
    step_class = trainer.TrainStep
    monkeypatch.setattr(
        trainer, "TrainStep", lambda network, *args: inject_out_of_memory(network, bool) or step_class(network, *args)
    )
    with pytest.raises(ResourceError, match="smaller --image-size"):
        tercel.train(scenes, out=tmp_path, **TINY_SETTINGS)


def test_divergence_stops_the_run_and_keeps_the_finite_checkpoint(scenes, tmp_path, monkeypatch):
    finite_weights, schedule = {}, trainer.LRSchedule.__call__
    monkeypatch.setattr(trainer.LRSchedule, "__call__", lambda self, step: schedule(self, step) if step < 4 else 1e30)
    with pytest.raises(NumericalError, match=r"diverged.*Lower --lr"):
        callback = StepCallback(5, lambda: finite_weights.update(read_weights(tmp_path)))
        tercel.train(scenes, epochs=12, val=False, callbacks=[callback], out=tmp_path, **TINY_SETTINGS)
    assert_close(read_weights(tmp_path), finite_weights, atol=0, rtol=0)


def test_tensorboard_wandb_and_the_profiler_record_the_run(scenes, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for prefix in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{prefix}_DIR", str(tmp_path / prefix))
    settings = {"track": ["tensorboard", "wandb"], "profile": (2, 3), "log_interval": 2, "epochs": 1}
    run = tercel.train(scenes, out=tmp_path / "run", **settings, **TINY_SETTINGS)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    logged_losses = [
        (record["step"], pytest.approx(record["loss"])) for record in read_records(run) if "loss" in record
    ]
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == logged_losses
    assert events.Scalars("box/AP50")[0].value == pytest.approx(run.scores["box"]["AP50"])
    wandb_log = next(run.path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"train/rpn_class" in wandb_log and b"box/AP50" in wandb_log and b"fasterrcnn-tiny" in wandb_log
    trace = json.loads((run.path / "trace.json").read_text())["traceEvents"]
    assert (
        sum(event["name"].startswith("Optimizer.step") and event.get("cat") == "user_annotation" for event in trace)
        == 2
    )
