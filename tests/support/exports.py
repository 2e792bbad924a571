"""Input images for exported models, and modified copies of exported graphs that need no second trace."""

from contextlib import contextmanager

import cv2
import numpy as np
import pytest
import torch
from onnx import ModelProto, numpy_helper

from support.batches import perturb_parameters
from tercel.data.synthetic import draw_scene
from tercel.exporter import formats, tracing
from tercel.exporter.log_suppression import suppress_logs

IDENTITY_NETWORK = """
<ir_version: 8, opset_import: ["": 18]>
identity (uint8[B, R, 32, C, 96] cells, int64[B, 2] sizes) => (float[B, 3, H, W] semantic_logits)
<int64[1] zero = {0}, int64[1] inferred = {-1}, int64[1] divisor = {32}, int64[1] three = {3}>
{
    row_count = Shape<start = 1, end = 2>(cells)
    height = Mul(row_count, divisor)
    shape = Concat<axis = 0>(zero, height, inferred, three)
    pixels = Reshape(cells, shape)
    floats = Cast<to = 1>(pixels)
    semantic_logits = Transpose<perm = [0, 3, 1, 2]>(floats)
}
"""
"""A traced network, in ONNX's text format, that returns its padded input as its logits."""


@contextmanager
def cache_traces():
    """Trace once per value of `nms`, because tracing dominates export time. All exports must be of the same network."""
    trace, cache = tracing.trace_network, {}

    def trace_with_cache(network, nms):
        cache[nms] = cache.get(nms) or trace(network, nms).SerializeToString()
        return ModelProto.FromString(cache[nms])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracing, "trace_network", trace_with_cache)
        yield


def make_images(size, count, seed=0):
    rng = np.random.default_rng(seed)
    return [cv2.resize(draw_scene(rng)[0], size[::-1]) for _ in range(count)]


@torch.no_grad()
def condition_weights(network):
    """Adjust the weights of `network` so that score differences exceed rounding error and boxes are small."""
    for head in getattr(perturb_parameters(network), "heads", ()):
        head.logits.weight.mul_(10)
        head.logits.bias.add_(4.5)
        head.sides.bias.sub_(torch.arange(17).repeat(4))
    return network


def save_onnx_model(model, path):
    """Save `model` with its existing metadata, in the format selected by the suffix of `path`."""
    with suppress_logs():
        formats.save_model(model, path, {item.key: item.value for item in model.metadata_props})
    return path


def suppress_class_logits(model):
    """Lower the bias of every class except the background, so that `model` detects nothing."""
    biases = [tensor for tensor in model.graph.initializer if tensor.name.endswith(".logits.bias")]
    assert biases
    for tensor in biases:
        values = numpy_helper.to_array(tensor).copy()
        values[int("box_head" in tensor.name) :] = -50
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return model


def assert_predictions_close(expected, actual):
    """Assert that `actual` is close to `expected` in any order, because nearly equal scores can sort differently."""
    if expected.label_map is not None:
        assert (expected.label_map == actual.label_map).mean() > 0.995
        return
    assert len(expected) > 0 and abs(len(expected) - len(actual)) <= 2
    distance = abs(expected.boxes[:, None] - actual.boxes).max(2) + (expected.labels[:, None] != actual.labels)
    is_matched = distance.min(1) < 0.05
    assert is_matched.mean() >= 0.9
    expected, actual = expected[is_matched], actual[distance.argmin(1)[is_matched]]
    np.testing.assert_allclose(expected.scores, actual.scores, atol=1e-3)
    if expected.mask_crops is not None:
        np.testing.assert_allclose(expected.mask_crops, actual.mask_crops, atol=1e-2)
