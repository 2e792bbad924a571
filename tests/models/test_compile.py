"""`torch.compile` captures each family's loss and prediction as one graph, with the results of eager mode."""

import copy

import pytest
import torch
from support.batches import FAMILIES, make_random_batch, perturb_parameters
from torch.testing import assert_close

from tercel import create_model
from tercel.ops import backend

FAST_PRESET = "deeplabv3-tiny"


@pytest.fixture(params=[pytest.param(name, marks=[] if name == FAST_PRESET else pytest.mark.slow) for name in FAMILIES])
def network(request):
    torch.compiler.reset()
    overrides = {"roi_samples": 16, "test_proposals": 16} if "rcnn" in request.param else {}
    return perturb_parameters(create_model(request.param, 3, weights="none", **overrides))


def compute_losses_and_gradients(network, batch, should_compile):
    network = copy.deepcopy(network)
    function = torch.compile(network, fullgraph=True, backend="aot_eager") if should_compile else network
    torch.manual_seed(0)
    losses = function(batch)
    losses.total.backward()
    gradients = {name: parameter.grad for name, parameter in network.named_parameters() if parameter.requires_grad}
    return losses.losses, gradients, dict(network.named_buffers())


def test_compiled_losses_and_gradients_match_eager_mode(network):
    batch = make_random_batch()
    actual, expected = (compute_losses_and_gradients(network, batch, flag) for flag in (True, False))
    assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_compiled_prediction_matches_eager_mode(network, monkeypatch):
    batch, network = make_random_batch(), network.eval()
    actual = torch.compile(network.predict, fullgraph=True, backend="aot_eager")(batch, 0.0, 10)
    monkeypatch.setattr(backend, "requires_static_shapes", lambda device: True)  # also compute the padded rows
    assert_close(actual.get_tensors(), network.predict(batch, 0.0, 10).get_tensors(), atol=1e-4, rtol=1e-3)
