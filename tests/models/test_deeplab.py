import pytest
import torch
from support.batches import make_random_batch
from support.third_party import randomize_weights, save_checkpoint
from torch.testing import assert_close
from torchvision.models.segmentation import deeplabv3_resnet101

from tercel import create_model
from tercel.models.deeplab.loss import upsampled_cross_entropy
from tercel.models.factory import load_network
from tercel.models.passes.fuse import fuse_network


@torch.no_grad()
def test_r101_logits_and_losses_match_torchvision(tmp_path):
    reference = randomize_weights(deeplabv3_resnet101(weights_backbone=None, aux_loss=True))
    network = load_network(save_checkpoint(reference.state_dict(), tmp_path / "model.pth")).eval()
    batch = make_random_batch(((128, 160), 0), classes=21)
    expected = reference((batch.images - network.pixel_mean[:, None, None]) / network.pixel_std[:, None, None])
    assert expected["out"].std((2, 3)).min() > 1e-4
    assert_close(network.predict(batch).semantic_logits, expected["out"], atol=1e-4, rtol=0)
    assert_close(fuse_network(network).predict(batch).semantic_logits, expected["out"], atol=1e-4, rtol=0)
    cross_entropy_losses = {
        key: torch.nn.functional.cross_entropy(expected[key], batch.label_map.long(), ignore_index=-1)
        for key in expected
    }
    assert_close(network(batch).losses, {"pixel": cross_entropy_losses["out"], "aux": cross_entropy_losses["aux"] / 2})


@pytest.mark.parametrize("preset_name", ["deeplabv3-tiny", "deeplabv3plus-tiny"])
def test_fully_ignored_image_has_zero_loss_and_a_connected_graph(preset_name):
    network, batch = create_model(preset_name, 3), make_random_batch(((64, 64), 0))
    batch.label_map.fill_(-1)
    total_loss = network(batch).total
    total_loss.backward()
    assert total_loss == 0
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in network.parameters())


@pytest.mark.parametrize("autocast", [False, True])
def test_the_fused_loss_equals_upsampling_and_then_cross_entropy(autocast):
    logits, label_map = (torch.randn(2, 5, 4, 6) * 3).requires_grad_(), torch.randint(-1, 5, (2, 64, 96))
    upsampled_logits = torch.nn.functional.interpolate(logits, (64, 96), mode="bilinear")
    expected = torch.nn.functional.cross_entropy(upsampled_logits, label_map, ignore_index=-1)
    with torch.autocast("cpu", enabled=autocast):
        loss, accuracy = upsampled_cross_entropy(logits, label_map.short())
    assert_close((loss, accuracy), (expected, (upsampled_logits.argmax(1) == label_map)[label_map >= 0].float().mean()))
    assert_close(*(torch.autograd.grad(3 * value, logits) for value in (loss, expected)))
