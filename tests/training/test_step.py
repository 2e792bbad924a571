import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.batches import FAMILIES, make_random_batch, make_random_sample, make_step
from timm.layers import BatchNormAct2d
from torch.testing import assert_close

from tercel import Augment, create_model
from tercel.config import DeviceConfig, TrainConfig
from tercel.data.collate import collate
from tercel.data.transforms.augment import SampleRNG
from tercel.distributed.context import DistributedContext
from tercel.models.registry import get_preset
from tercel.ops.matcher import get_instance_chunks
from tercel.runtime.device import DeviceContext
from tercel.structures import Losses
from tercel.training.defaults import resolve_config
from tercel.training.lr_scheduler import LRSchedule
from tercel.training.pruning import MagnitudePruner
from tercel.training.sync_batch_norm import SyncBatchNorm2d, convert_sync_batch_norm
from tercel.training.validation import BestCheckpoint


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw", "clip_norm": 1.0},
        {"optimizer": "sgd", "clip_norm": 0.5},
        {"optimizer": "sgd", "clip_value": 0.01},
    ],
)
def test_flat_update_matches_a_per_parameter_optimizer(settings):
    reference = create_model("deeplabv3-tiny", 3, dropout=0.0, aux_weight=0.0)
    step = make_step(
        "deeplabv3-tiny", network=copy.deepcopy(reference), weight_decay=0.1, backbone_lr_factor=0.5, **settings
    )
    groups = [
        {
            "params": [parameter],
            "lr_factor": 0.5 if name.startswith("backbone") else 1,
            "weight_decay": 0.1 if parameter.ndim > 1 else 0,
        }
        for name, parameter in reference.named_parameters()
    ]
    optimizer = (
        torch.optim.AdamW(groups, betas=(0.9, 0.99))
        if settings["optimizer"] == "adamw"
        else torch.optim.SGD(groups, momentum=0.9)
    )
    expected_ema = {name: value.clone() for name, value in reference.state_dict().items() if value.is_floating_point()}
    for index, lr in enumerate([1e-3, 3e-3, 2e-3], 1):
        batch = make_random_batch(seed=index)
        step(batch, lr)
        optimizer.zero_grad()
        reference(batch).total.backward()
        if "clip_norm" in settings:
            torch.nn.utils.clip_grad_norm_(reference.parameters(), settings["clip_norm"])
        else:
            torch.nn.utils.clip_grad_value_(reference.parameters(), settings["clip_value"])
        for group in optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        optimizer.step()
        for name, value in expected_ema.items():
            value.lerp_(reference.state_dict()[name], 1 - (1 + index) / (10 + index))

    def compute_max_error(actual, expected):
        return max((actual[name] - expected[name]).abs().mean() for name in expected_ema)

    tolerance = 2e-4 if settings["optimizer"] == "adamw" else 2e-5  # Adam amplifies rounding errors near zero.
    assert compute_max_error(step.network.state_dict(), reference.state_dict()) < tolerance
    with step.update.use_ema_weights():
        assert compute_max_error(step.network.state_dict(), expected_ema) < tolerance
    assert compute_max_error(step.network.state_dict(), expected_ema) > 5 * tolerance


def test_gradient_accumulation_matches_the_full_batch():
    network = create_model("deeplabv3-tiny", 3, dropout=0.0, aux_weight=0.0)
    batch = make_random_batch(*[((64, 64), 0)] * 3)
    batch.label_map.clamp_(min=0)
    steps = [
        make_step("deeplabv3-tiny", network=copy.deepcopy(network), optimizer="sgd", accumulate=micro_batch_count)
        for micro_batch_count in (1, 2)
    ]
    for step in steps:
        step.network.eval()  # In training mode, BatchNorm statistics depend on the micro-batch.
        step(batch, 0.1)
    assert_close(steps[1].update.parameters.values, steps[0].update.parameters.values)
    assert steps[1].read_metrics() == pytest.approx(steps[0].read_metrics())


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_non_finite_step_changes_no_weights(optimizer):
    step = make_step("maskrcnn-tiny", optimizer=optimizer)
    initial_values = step.update.parameters.values.clone()
    step.network.pixel_std.zero_()
    step(make_random_batch(), 1e-2)
    assert_close(
        (step.update.parameters.values, step.update.ema_weights), (initial_values, initial_values), atol=0, rtol=0
    )
    assert (step.update.skipped, step.update.steps) == (1, 0)
    step.network.pixel_std.fill_(58)
    step(make_random_batch(), 1e-2)
    assert step.update.parameters.values.isfinite().all() and (step.update.consecutive_skips, step.update.steps) == (
        0,
        1,
    )
    assert math.isfinite(step.read_metrics()["loss"])


def test_loss_scale_decreases_until_fp16_steps_apply():
    step, batch = make_step("fasterrcnn-tiny", "fp16"), make_random_batch(((64, 64), 2))
    step.update.loss_scale.fill_(2.0**22)
    while not step.update.steps:
        step(batch, 1e-3)
    assert step.update.skipped > 0 and step.update.loss_scale == 2.0 ** (22 - step.update.skipped)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("preset", FAMILIES)
def test_batch_of_empty_crowded_tiny_and_thin_images_is_finite(preset, precision):
    step, rng = make_step(preset, precision, network=create_model(preset, 3, image_size=64)), np.random.default_rng(0)
    samples = [
        make_random_sample(rng, *spec) for spec in [((90, 120), 0), ((200, 200), 500), ((1, 1), 1), ((150, 7350), 4)]
    ]
    initial_values = step.update.parameters.values.clone()
    for strength in ("light", "strong"):
        batch = collate(
            [
                Augment(step.network.framing, strength)(sample, SampleRNG([index], 0.5, samples))
                for index, sample in enumerate(samples)
            ]
        )
        step(batch, 1e-3, progress=strength == "strong")
        assert all(map(math.isfinite, step.read_metrics().values()))
    assert step.update.parameters.values.isfinite().all()
    assert precision == "fp16" or (step.update.steps == 2 and not step.update.parameters.values.equal(initial_values))


@pytest.mark.parametrize("preset_name", FAMILIES[:3])
def test_images_without_objects_have_no_box_loss(preset_name):
    losses = create_model(preset_name, 3)(make_random_batch(((64, 64), 0), ((1, 1), 0))).losses
    assert {key: bool(value > 0) for key, value in losses.items()} == {key: key.endswith("class") for key in losses}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_losses_of_large_boxes_and_ema_weights_are_float32(precision):
    step, batch = make_step("fasterrcnn-tiny", precision), make_random_batch(((320, 320), 1))
    batch.boxes[0, 0] = torch.tensor([10, 10, 310, 310])  # The area overflows fp16.
    with step.device_context.autocast():
        losses = step.network(batch).losses
    assert all(loss.dtype == torch.float32 and 0 < loss < 100 for loss in losses.values())
    assert step.update.ema_weights.dtype == torch.float32


@pytest.mark.parametrize("preset_name", ["fasterrcnn-tiny", "ppyoloe-tiny"])
def test_chunked_matching_produces_the_same_losses(preset_name, monkeypatch):
    network, batch = create_model(preset_name, 3), make_random_batch(((128, 128), 2000))
    torch.manual_seed(0)
    chunked_losses = network(batch).losses
    monkeypatch.setattr(get_instance_chunks, "__defaults__", (2048,))
    monkeypatch.setattr("tercel.models.rcnn.anchors.INSTANCE_CHUNK_SIZE", 2048)
    torch.manual_seed(0)
    assert_close(network(batch).losses, chunked_losses)


def test_lr_schedules_have_the_expected_values():
    def compute_lrs(schedule_name, steps, **settings):
        settings |= {"lr": 0.01, "epochs": 116, "steps_per_epoch": 100, "warmup_steps": 1600, "warmup_factor": 0.001}
        return list(map(LRSchedule(schedule=schedule_name, **settings), steps))

    assert compute_lrs("step", [0, 10, 20, 1600]) == pytest.approx([1e-5, 7.24375e-5, 1.34875e-4, 0.01])
    assert compute_lrs("step", [4999, 5000, 9000], lr_decay_epochs=(50, 90)) == pytest.approx([0.01, 1e-3, 1e-4])
    assert compute_lrs("cosine", [1600, 6600, 11600]) == pytest.approx([0.01, 0.005, 0])
    assert compute_lrs("poly", [1600, 6600, 11600]) == pytest.approx([0.01, 0.01 * 0.5**0.9, 0])


def test_defaults_depend_on_the_image_count():
    preset, device_context = get_preset("maskrcnn-r50"), DeviceContext.from_config(DeviceConfig(device="cpu"))
    arguments = preset.recipe, preset.resize_config, device_context
    small_dataset_config = resolve_config(TrainConfig(), *arguments, 20, 3)
    coco = resolve_config(TrainConfig(batch_size=16), *arguments, 118_000, 5000)
    assert (
        small_dataset_config.epochs * 20 / small_dataset_config.batch_size > 500
        and small_dataset_config.warmup_steps < 60
    )
    assert (coco.epochs, coco.warmup_steps, coco.val_interval) == (12, 1000, 1) and 1e-4 <= coco.lr <= 3e-4
    assert resolve_config(TrainConfig(batch_size=16, optimizer="sgd"), *arguments, 118_000, 0).lr == 0.02


def test_loss_scale_is_not_restored_when_the_precision_changes():
    fp16_update, fp32_update = (make_step("fasterrcnn-tiny", precision).update for precision in ("fp16", "fp32"))
    saved_state = copy.deepcopy(fp32_update.state_dict())
    fp32_update.load_state_dict(fp16_update.state_dict()), fp16_update.load_state_dict(saved_state)
    assert (fp16_update.loss_scale, fp32_update.loss_scale) == (4096, 1)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_host_and_device_skip_a_non_finite_step_identically(optimizer):
    network, results = create_model("deeplabv3-tiny", 3), []
    for is_on_device in (True, False):
        update = make_step("deeplabv3-tiny", network=copy.deepcopy(network), optimizer=optimizer).update
        update.skips_on_device = is_on_device
        update.lr.fill_(0.01)
        for gradient in (1, torch.nan, -2):
            update.parameters.grads.fill_(gradient)
            update()
        assert (update.steps, update.skipped) == (2, 1)
        results.append(update.parameters.values)
    assert torch.equal(*results)


def test_any_number_of_loss_terms_is_accumulated():
    network = create_model("deeplabv3-tiny", 3)
    names, parameter = [f"term_{index}" for index in range(50)], next(network.parameters())
    network.compute_losses = lambda _: Losses({name: parameter.sum() * 0 + index for index, name in enumerate(names)})
    step = make_step("deeplabv3-tiny", network=network, accumulate=2)
    step(make_random_batch(), 1e-3)
    assert step.read_metrics() == {"loss": 1225} | {name: index for index, name in enumerate(names)}


@pytest.mark.parametrize("length", [2, 32])
def test_unread_metric_sums_of_any_length_are_restored(length):
    step = make_step("deeplabv3-tiny")
    step.load_state_dict(step.state_dict() | {"unread": torch.tensor([3.0, 3000] + [0] * (length - 2))})
    step(make_random_batch(), 1e-3)
    assert step.read_metrics()["loss"] == pytest.approx(750, abs=2)


def test_resume_state_keys_are_stable():
    state = make_step("deeplabv3-tiny", prune=0.5).state_dict()
    assert state.keys() == {"network", "update", "unread"}
    assert state["update"].keys() == {
        *("exp_avg", "exp_avg_sq", "average", "mask"),
        *("loss_scale", "scale_loss", "steps", "skipped", "bad_streak", "good_streak"),
    }
    best_state = {"scores": {"box": {"AP": 0.5}}, "step": 4, "threshold": 0.3, "stale": 2, "final": True}
    best_checkpoint = BestCheckpoint.from_state_dict(best_state)
    assert (best_checkpoint.plateau_length, best_checkpoint.is_fully_pruned, best_checkpoint.state_dict()) == (
        2,
        True,
        best_state,
    )


def test_parameter_groups_control_lr_scale_weight_decay_and_pruning():
    network = create_model("deeplabv3-tiny", 3)
    groups = [
        replace(group, is_regularized=not group.is_backbone, lr_scale=0.25) for group in network.get_parameter_groups()
    ]
    network.get_parameter_groups = lambda: groups
    step = make_step("deeplabv3-tiny", network=network, optimizer="sgd", weight_decay=0.5, prune=0.5)
    step.update.parameters.values.fill_(1)
    step.update.lr.fill_(1)
    step.update()
    MagnitudePruner(step.update.config, 10, step.update).prune_weights(int(step.update.config.prune_during[1] * 10))
    for group in groups:
        for parameter in group.parameters.values():
            assert set(parameter.unique().tolist()) == ({0, 1 - 0.25 * 0.5} if group.is_regularized else {1})


def test_sync_batch_norm_conversion_preserves_state_activation_and_sharing():
    shared_norm = BatchNormAct2d(4, eps=0.1, momentum=0.3)
    network = torch.nn.Sequential(shared_norm, torch.nn.BatchNorm2d(4).eval(), shared_norm)
    reference, x = copy.deepcopy(network), torch.randn(2, 4, 3, 3)
    assert convert_sync_batch_norm(network, DistributedContext())
    assert [type(module) for module in network] == [SyncBatchNorm2d, torch.nn.BatchNorm2d, SyncBatchNorm2d]
    assert network[0] is network[2] and network[0].weight is shared_norm.weight
    assert_close(network(x), reference(x))
    assert_close(network[0].running_var, reference[0].running_var)
    assert list(network.state_dict()) == list(reference.state_dict())
