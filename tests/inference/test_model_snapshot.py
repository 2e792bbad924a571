"""A `Model` saves, reloads and exports the weights that it predicts with."""

import numpy as np
import pytest
import torch
from support.blobs import make_scene
from torch.testing import assert_close

import tercel


@pytest.fixture
def model_with_changed_network():
    torch.manual_seed(0)
    network = tercel.create_model("deeplabv3-tiny", classes=8, image_size=64)
    original_state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    model = tercel.Model(network, device="cpu")
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.normal_(std=0.1)
    return model, original_state


def test_save_and_load_use_the_snapshot(model_with_changed_network, tmp_path):
    model, original_state = model_with_changed_network
    expected = model.predict(make_scene(0)).label_map
    for reloaded_model in (tercel.load(model.save(tmp_path / "a.safetensors")), tercel.load(model, device="cpu")):
        assert_close(reloaded_model.network.state_dict(), original_state, atol=0, rtol=0)
        assert np.array_equal(reloaded_model.predict(make_scene(0)).label_map, expected)


def test_new_model_saves_the_current_weights(model_with_changed_network, tmp_path):
    network = model_with_changed_network[0].network
    reloaded_model = tercel.load(tercel.Model(network).save(tmp_path / "a.safetensors"))
    assert_close(reloaded_model.network.state_dict(), network.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_export_uses_the_snapshot(model_with_changed_network, tmp_path):
    pytest.importorskip("onnxruntime")
    model = tercel.load(model_with_changed_network[0], precision="fp32")
    exported_model = tercel.load(tercel.export(model_with_changed_network[0], out=tmp_path))
    assert (exported_model.predict(make_scene(0)).label_map == model.predict(make_scene(0)).label_map).mean() > 0.99
