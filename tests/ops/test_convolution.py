import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tercel.ops import convolution, winograd


@pytest.fixture(autouse=True)
def force_x86(monkeypatch):
    monkeypatch.setattr(convolution, "IS_X86", True)


def compute_output_and_gradients(output, inputs, grad):
    return [output.to(grad.dtype), *torch.autograd.grad(output.to(grad.dtype), inputs, grad)]


@pytest.mark.parametrize(
    ("kernel_size", "stride", "padding", "dilation", "autocast", "has_bias"),
    [
        (1, 1, 0, 1, True, True),
        (1, 1, 0, 3, False, False),
        (3, 1, 4, 4, True, False),
        (3, 1, 7, 7, False, True),
        (3, 1, 12, 12, False, False),
        (3, 2, 1, 1, False, True),
        (1, 2, 0, 1, False, False),
        ((5, 2), (3, 2), (4, 0), (2, 1), False, False),
    ],
)
def test_gemm_gradients_match_torch(kernel_size, stride, padding, dilation, autocast, has_bias):
    conv = nn.Conv2d(512, 256, kernel_size, stride, padding, dilation, bias=has_bias)
    x = torch.randn(2, 512, 7, 10, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        output = convolution.conv2d(x, conv, conv.weight, conv.bias)
    assert "GemmGradient" in output.grad_fn.name()
    grad = torch.randn(output.shape)
    actual, expected = (compute_output_and_gradients(out, [x, *conv.parameters()], grad) for out in (output, conv(x)))
    assert_close(actual, expected, rtol=0.02 if autocast else 1e-4, atol=0.4 if autocast else 1e-4)


@pytest.mark.parametrize("seed", range(25))
def test_winograd_equals_a_direct_convolution_in_float64(seed, monkeypatch):
    monkeypatch.setattr(winograd, "MAX_TILES_PER_CHUNK", 30)
    rng = random.Random(seed)
    batch_size, in_channels, out_channels, height, width, dilation = (
        rng.randint(1, maximum) for maximum in (5, 20, 20, 19, 19, 5)
    )
    layout = rng.choice([torch.channels_last, torch.contiguous_format])
    x = torch.randn(batch_size, in_channels, height, width).contiguous(memory_format=layout).requires_grad_()
    weight = (
        (torch.randn(out_channels, in_channels, 3, 3) / in_channels).contiguous(memory_format=layout).requires_grad_()
    )
    inputs = [x, weight, torch.randn(out_channels, requires_grad=True)]
    grad = torch.randn(batch_size, out_channels, height, width)
    results = compute_output_and_gradients(winograd.conv2d(*inputs, dilation), inputs, grad)
    reference = F.conv2d(*(tensor.double() for tensor in inputs), 1, dilation, dilation)
    for actual, expected in zip(results, compute_output_and_gradients(reference, inputs, grad), strict=True):
        assert_close(actual, expected, rtol=0, atol=2e-5 * max(expected.abs().max().item(), 1))


def test_winograd_is_selected_for_wide_layers_only_in_float32():
    conv, x = nn.Conv2d(128, 128, 3, padding=1), torch.randn(1, 128, 40, 40)
    output = convolution.conv2d(x, conv, conv.weight, conv.bias).relu_()
    assert_close(output, conv(x).relu(), rtol=0, atol=1e-4)
    assert "Winograd" in output.grad_fn.next_functions[0][0].name()
    with torch.autocast("cpu"):
        assert convolution.conv2d(x, conv, conv.weight, conv.bias).dtype == torch.bfloat16
