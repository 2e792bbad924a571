from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.batches import perturb_parameters
from support.blobs import make_scene

import tercel
from tercel.inference.cuda_graphs import InferenceGraphs


@pytest.mark.parametrize("preset", ["maskrcnn-tiny", "ppyoloe-tiny"])
def test_graphs_are_reused_across_thresholds_and_match_eager_results(preset):
    torch.manual_seed(0)
    network, image = perturb_parameters(tercel.create_model(preset, 3, image_size=64)), make_scene(0, (64, 64))
    eager_model, graph_model = (tercel.Model(network, device="cpu", precision="fp32") for _ in range(2))
    fake_recorder = SimpleNamespace(warm_up=lambda function: function(), capture=lambda function: function)
    graph_model.predictor.graphs = InferenceGraphs(fake_recorder)
    scores = eager_model.predict(image, 0, multi_label=True).scores
    thresholds = np.linspace(scores.min(), scores.max(), 8).tolist()
    for threshold in thresholds:
        actual, expected = (model.predict(image, threshold, multi_label=True) for model in (graph_model, eager_model))
        np.testing.assert_equal(actual.instances.fields, expected.instances.fields)
    assert len(set(thresholds)) == 8 and 1 <= len(graph_model.predictor.graphs._graphs) <= 2
