"""Graph replay matches eager execution. On a CPU, `FakeGraphRecorder` replays the captured operators."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.batches import FAMILIES, make_random_batch, make_step, perturb_parameters
from support.fake_graphs import FakeGraphRecorder
from torch.testing import assert_close

from tercel import Model, create_model
from tercel.inference.cuda_graphs import InferenceGraphs
from tercel.ops import backend
from tercel.structures.fields import FIELD_TYPES, FieldType
from tercel.training import executors
from tercel.training.executors import BatchShape, CudaGraphExecutor, StepStages

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")


@pytest.fixture(autouse=True)
def static_shapes(monkeypatch):
    monkeypatch.setattr(backend, "requires_static_shapes", lambda device: True)


class PassthroughRecorder(FakeGraphRecorder):
    """Replays by calling the Python function, so that a test can inspect the static inputs."""

    def capture(self, function):
        self.capture_count += 1
        return function


def make_executor(forward, recorder, is_padding_invariant=False):
    stages = StepStages(forward, *[lambda: None] * 3)
    return CudaGraphExecutor(stages, torch.device("cpu"), recorder, is_padding_invariant)


def collect_losses(step):
    """Train for 10 steps on two alternating padded sizes, with varying image sizes and instance counts."""
    losses = []
    for index in range(10):
        image_specs = ((64 + index % 2 * 64, 96), 17 + index), ((60 - index, 70 + index), index)
        torch.manual_seed(index)
        step(make_random_batch(*image_specs, seed=index), 1e-3 / (1 + index), index / 10)
        losses.append(step.read_metrics()["loss"])
    return losses


def make_eager_and_graph_steps(preset_name, recorder, **architecture):
    network = create_model(preset_name, 3, **architecture)
    eager_step, graph_step = (make_step(preset_name, network=copy.deepcopy(network)) for _ in range(2))
    graph_step.enable_cuda_graphs(recorder)
    return eager_step, graph_step


def test_fake_recorder_defers_execution_and_replays_only_the_captured_operators():
    accumulator, increments = torch.zeros(2), [1]
    replay = FakeGraphRecorder().capture(lambda: accumulator.add_(increments[0]))
    assert accumulator.tolist() == [0, 0]
    increments[0] = 100
    replay(), replay()
    assert accumulator.tolist() == [2, 2]
    with pytest.raises(AssertionError, match="during capture"):
        FakeGraphRecorder().capture(lambda: accumulator.sum().item())


@pytest.mark.parametrize("preset_name", FAMILIES)
def test_replayed_losses_equal_eager_losses(preset_name):
    eager_step, graph_step = make_eager_and_graph_steps(preset_name, recorder := FakeGraphRecorder(is_memory_low=True))
    assert collect_losses(graph_step) == collect_losses(eager_step)
    assert_close(graph_step.update.ema_weights, eager_step.update.ema_weights, atol=0, rtol=0)
    assert recorder.capture_count >= 5


@pytest.mark.parametrize("is_reset_enabled", [True, False])
def test_graphs_must_be_recaptured_when_ppyoloe_switches_from_atss(is_reset_enabled, monkeypatch):
    if not is_reset_enabled:
        monkeypatch.setattr(CudaGraphExecutor, "reset", lambda self: None)
    eager_step, graph_step = make_eager_and_graph_steps(
        "ppyoloe-tiny", recorder := FakeGraphRecorder(), static_share=0.5
    )
    actual, expected = collect_losses(graph_step), collect_losses(eager_step)
    assert actual[:5] == expected[:5]
    assert (actual[5:] == expected[5:]) == is_reset_enabled
    assert recorder.capture_count == (10 if is_reset_enabled else 5)  # Two graphs per shape, and one for the update.


def test_shape_count_is_bounded_and_padding_has_no_stale_targets():
    calls, recorder = [], PassthroughRecorder(is_memory_low=True)

    def record_inputs(batch):
        calls.append((BatchShape.from_batch(batch), int(batch.valid.sum()), int((batch.label_map >= 0).sum())))

    executor = make_executor(record_inputs, recorder)
    for index, size in enumerate((torch.randint(2, 14, (300, 2)) * 32).tolist()):
        batch = make_random_batch((size, index * 7 % 40), seed=index)
        executor.run_forward_backward(batch)
        assert calls[-1][0].contains(BatchShape.from_batch(batch))
        assert calls[-1][1:] == (index * 7 % 40, (batch.label_map >= 0).sum())
    assert len({shape for shape, *_ in calls[-100:]}) <= executors.MAX_SHAPES
    assert recorder.capture_count < 300


def test_static_inputs_pad_extra_fields_with_their_fill_value(monkeypatch):
    monkeypatch.setitem(FIELD_TYPES, "track_ids", FieldType(np.int64, fill_value=-1))
    inputs, batch = [], make_random_batch(((64, 64), 8))
    executor = make_executor(inputs.append, PassthroughRecorder())
    executor.run_forward_backward(batch)
    executor.run_forward_backward(replace(batch, extra_fields={"track_ids": torch.arange(8)[None]}))
    assert not inputs[0].extra_fields
    assert inputs[1].extra_fields["track_ids"].tolist() == [[*range(8), *[-1] * (executors.MIN_INSTANCE_COUNT - 8)]]


def test_larger_shape_is_reused_until_the_padding_budget_is_exhausted(monkeypatch):
    monkeypatch.setattr(executors, "PADDING_BUDGET_PIXELS", 3.5 * 64 * 64)
    heights = []
    executor = make_executor(lambda batch: heights.append(batch.images.shape[2]), PassthroughRecorder(), True)
    for height in (128, 64, 64, 64, 64, 64):
        executor.run_forward_backward(make_random_batch(((height, 64), 1)))
    assert heights == [128, 128, 128, 128, 64, 64]


@pytest.mark.parametrize("preset_name", FAMILIES)
def test_replayed_predictions_equal_eager_predictions(preset_name):
    network, rng = perturb_parameters(create_model(preset_name, 3, image_size=64)), np.random.default_rng(0)
    eager_model, graph_model = Model(network), Model(network)
    eager_model.predictor.graphs = None
    graph_model.predictor.graphs = graph_model.predictor.graphs or InferenceGraphs(FakeGraphRecorder())
    for index in range(10):
        image = rng.integers(0, 256, (64, 90 - index if index % 2 else 40, 3), np.uint8)
        actual, expected = (model.predict(image, 0.0) for model in (graph_model, eager_model))
        for attribute in ("boxes", "scores", "label_map"):
            assert_close(getattr(actual, attribute), getattr(expected, attribute))
    assert graph_model.predictor.graphs._graphs


@requires_gpu
def test_cuda_out_of_memory_error_increases_the_micro_batch_count():
    step, batch = make_step("deeplabv3-tiny", "auto", "cuda"), make_random_batch(*[((1024, 1024), 0)] * 16)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.2e9 / torch.cuda.get_device_properties().total_memory)
    try:
        for _ in range(4):
            step(batch, 1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert step.micro_batch_count > 1 and step.update.steps == 4


@requires_gpu
@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
@pytest.mark.parametrize("preset_name", FAMILIES)
def test_cuda_graph_losses_match_eager_losses(preset_name, precision):
    network = create_model(preset_name, 3)
    eager_step, graph_step = (
        make_step(preset_name, precision, "cuda", copy.deepcopy(network), graph=graph) for graph in (False, True)
    )
    assert isinstance(graph_step.executor, CudaGraphExecutor) and not isinstance(eager_step.executor, CudaGraphExecutor)
    tolerance = 0.05 if precision == "fp32" else 0.15  # Atomic sums round differently, which changes the sampled ROIs.
    assert collect_losses(graph_step) == pytest.approx(collect_losses(eager_step), rel=tolerance)


@requires_gpu
@pytest.mark.parametrize("preset_name", FAMILIES)
def test_cuda_step_never_synchronizes(preset_name):
    step, batch = make_step(preset_name, "auto", "cuda", graph=False), make_random_batch().to("cuda")
    step(batch, 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(batch, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.read_metrics()["loss"] > 0
