import copy
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tercel.models.layers import ConvNormAct
from tercel.models.passes.fuse import prepare_conv_weights
from tercel.ops import convolution

pytestmark = pytest.mark.skipif(not convolution.IS_X86, reason="non-x86 CPUs use the standard convolution")


@pytest.mark.parametrize("activation", [None, nn.ReLU, nn.SiLU])
@pytest.mark.parametrize("seed", range(12))
def test_prepared_layers_match_standard_layers_in_float64(seed, activation):
    rng = random.Random(seed)
    in_channels, out_channels = rng.choice([(3, 16), (21, 7), (96, 96), (192, 80), (320, 256)])
    kernel_size, stride, dilation = rng.choice([(1, 1, 1), (3, 1, 1), (3, 1, 1), (3, 1, 2), (3, 2, 1)])
    block = ConvNormAct(
        in_channels, out_channels, kernel_size, norm="none", act=activation, stride=stride, dilation=dilation
    )
    block.to(memory_format=torch.channels_last).requires_grad_(False)
    reference = copy.deepcopy(block).double()
    prepare_conv_weights(block)
    for shape in ((1, in_channels, 40, 37), (3, in_channels, 2, 1), (2, in_channels, 19, 24)):
        x = torch.randn(shape).contiguous(memory_format=rng.choice([torch.channels_last, torch.contiguous_format]))
        conv_output = F.conv2d(
            x.double(), reference.conv.weight, reference.conv.bias, stride, reference.conv.padding, dilation
        )
        residual = rng.choice([None, torch.randn(conv_output.shape)])
        with torch.inference_mode():
            assert block.conv.supports_input(x)
            actual = block(x, residual)
        expected = reference.act(conv_output if residual is None else conv_output + residual)
        assert_close(actual.double(), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_copy_does_not_share_cached_weights_and_a_prepared_layer_can_be_freed():
    block, x = ConvNormAct(8, 8, norm="none", act=nn.SiLU), torch.randn(1, 8, 4, 4)
    prepare_conv_weights(block)
    block(x)
    block_copy, weight_reference = copy.deepcopy(block), weakref.ref(block.conv.weight)
    block_copy.conv.weight.neg_()
    assert_close(block_copy(x), F.silu(block_copy.conv(x)))
    del block
    gc.collect()
    assert weight_reference() is None
