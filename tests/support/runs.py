"""Helpers for training tests. Per-rank functions are defined here so that subprocesses can import them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file

import tercel
from support.batches import make_random_batch, make_step
from tercel.distributed.context import init_distributed
from tercel.inference.evaluation import EvaluationLoop

TINY_SETTINGS = {"model": "fasterrcnn-tiny", "image_size": 64}


def read_records(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def read_weights(run, checkpoint_name="last"):
    return load_file(Path(run) / f"{checkpoint_name}.safetensors")


def generate_items(count=6):
    rng = np.random.default_rng(0)
    for index in range(count):
        image = rng.integers(0, 60, (64, 80 + index, 3), np.uint8)
        boxes = [[5 + 25 * box_index, 10, 25 + 25 * box_index, 40] for box_index in range(index % 4)]
        for x1, y1, x2, y2 in boxes:
            image[y1:y2, x1:x2] = 250
        yield image, boxes, [1] * len(boxes)


class StepCallback(tercel.Callback):
    """Callback that calls `action` after training step `step`, or raises `KeyboardInterrupt` if `action` is None."""

    def __init__(self, step, action=None):
        self.step, self.action = step, action

    def on_step_end(self, status):
        if status.step == self.step:
            if not self.action:
                raise KeyboardInterrupt
            self.action()


def start_python(*arguments, **options):
    """Start a single-threaded Python subprocess with `arguments`."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, text=True, **options)


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


GRADIENT_CASES = {
    "maskrcnn-tiny": {"backbone_norm": "frozen", "head_norm": "group"},
    "ppyoloe-tiny": {},
    "deeplabv3-tiny": {"dropout": 0.0, "aux_weight": 0.0},
}


def make_imbalanced_batch():
    """Return a batch whose second half has one instance in total, and about 50% ignored pixels."""
    batch = make_random_batch(((96, 96), 6), ((90, 70), 3), ((64, 96), 0), ((96, 80), 1))
    batch.label_map[2:, :40] = -1
    return batch


def compute_step_delta(preset, distributed):
    """Return the change in weights and statistics from one SGD step, with deterministic per-image sampling."""
    torch.manual_seed(0)
    network = tercel.create_model(preset, 3, **GRADIENT_CASES[preset])
    step = make_step(preset, network=network, distributed=distributed, optimizer="sgd", clip_norm=0.0, weight_decay=0.0)
    rank_batch_size, initial_values = 4 // distributed.world_size, step.update.parameters.values.clone()

    def sample_fixed_noise(shape, device):
        return torch.from_numpy(np.random.default_rng(0).random(shape[1], np.float32)).expand(shape)

    with patch("torch.rand", sample_fixed_noise):
        step(make_imbalanced_batch()[distributed.rank * rank_batch_size :][:rank_batch_size], 1.0)
    return step.update.parameters.values - initial_values


def inject_out_of_memory(network, predicate):
    """Make `network` raise `torch.OutOfMemoryError` on the batches for which `predicate` is true."""

    def raise_if_selected(_, inputs):
        if predicate(inputs[0]):
            raise torch.OutOfMemoryError("CUDA out of memory")

    network.register_forward_pre_hook(raise_if_selected)


def collect_two_rank_results(run, data):
    """Return the results of the two-rank gradient, evaluation and out-of-memory checks, from one process group."""
    with init_distributed(torch.device("cpu")) as distributed:
        results = {"changes": {name: compute_step_delta(name, distributed) for name in GRADIENT_CASES}}
        model, split = tercel.load(run), tercel.Dataset.open(data)["val"]
        evaluators = {
            count: EvaluationLoop(split[:count]).run(model.predictor, distributed=distributed) for count in (1, 5)
        }
        results["scores"] = {
            count: evaluator.evaluate() for count, evaluator in evaluators.items() if distributed.is_main_process
        }
        results["images"] = {count: sorted(evaluator.records) for count, evaluator in evaluators.items()}

        torch.manual_seed(0)
        step = make_step("fasterrcnn-tiny", distributed=distributed, sync_norm=False)
        inject_out_of_memory(step.network, lambda batch: distributed.rank == 1 and len(batch) > 1)
        for seed in range(2):
            (step.micro_batch_count,) = distributed.all_reduce_max(step.micro_batch_count)
            step(make_random_batch(seed=seed + 2 * distributed.rank), 1e-3)
        update = step.update
        results["out_of_memory"] = distributed.gather_object(
            (step.micro_batch_count, int(update.skipped), int(update.steps), update.parameters.values)
        )
        return results
