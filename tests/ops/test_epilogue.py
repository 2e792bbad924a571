"""Compare the fused kernels with unfused layers. Without a GPU, Triton runs in its interpreter."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tercel.models.layers import ConvNormAct, conv_norm_act
from tercel.ops import backend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16] if DEVICE == "cuda" else [torch.float32])
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("activation", [None, nn.ReLU, nn.SiLU])
@pytest.mark.parametrize(("norm", "channels"), [("batch", 24), ("batch", 72), ("none", 40), ("frozen", 16)])
def test_outputs_gradients_and_statistics_match_unfused_layers(
    norm, channels, activation, with_residual, dtype, monkeypatch
):
    pytest.importorskip("triton")
    monkeypatch.setattr(backend, "has_triton", lambda device: device.type == DEVICE)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    block = ConvNormAct(8, channels, 3, norm=norm, act=activation)
    block.load_state_dict({name: value + torch.rand(value.shape) * 0.1 for name, value in block.state_dict().items()})
    inputs = [torch.randn(3, 8, 7, 9) + 1, torch.randn(3, channels, 7, 9), torch.tensor([0.7])]
    grad = torch.randn(3, channels, 7, 9)

    def run_block(is_fused):
        device, input_dtype = (DEVICE, dtype) if is_fused else ("cpu", torch.float64)
        layer = copy.deepcopy(block).to(device, torch.promote_types(input_dtype, torch.float32))
        x, residual = (tensor.to(device, input_dtype, copy=True).requires_grad_() for tensor in inputs[:2])
        gain = inputs[2].to(device, copy=True).requires_grad_() if norm == "batch" else None
        with torch.autocast(device, enabled=input_dtype == torch.bfloat16, dtype=torch.bfloat16):
            if is_fused:
                out = conv_norm_act(x, layer.conv, layer.norm, layer.act, residual if with_residual else None, gain)
            else:
                out = nn.functional.conv2d(x, layer.conv.weight, layer.conv.bias, padding=1)
                out = (
                    out * layer.norm.scale[:, None, None] + layer.norm.shift[:, None, None] if norm == "frozen" else out
                )
                out = layer.act(layer.norm(out) * (1 if gain is None else gain) + residual * with_residual)
        leaves = [x, *layer.parameters(), *[residual][:with_residual], *[gain][: gain is not None]]
        grads = torch.autograd.grad(out, leaves, grad.to(device, input_dtype))
        return [out, *grads, *(value for name, value in layer.state_dict().items() if "running" in name)]

    for actual, expected in zip(run_block(True), run_block(False), strict=True):
        error = (actual.cpu().double() - expected).norm() / expected.norm().clamp(min=10)
        assert error < (1e-4 if dtype == torch.float32 else 0.15)


def test_prediction_applies_silu_in_place(monkeypatch):
    pytest.importorskip("triton")
    block, x = ConvNormAct(8, 16, norm="none", act=nn.SiLU).to(DEVICE), torch.randn(2, 8, 5, 5, device=DEVICE)
    monkeypatch.setattr(backend, "has_triton", lambda device: True)
    with torch.inference_mode():
        assert_close(block(x), nn.functional.silu(block.conv(x)), atol=1e-3, rtol=1e-3)
