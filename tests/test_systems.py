"""Windows and MPS behaviour that can be tested on any platform."""

import copy

import pytest
import torch
from support.batches import make_random_batch, make_step
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tercel import create_model
from tercel.config import DeviceConfig
from tercel.runtime.device import DeviceContext
from tercel.training.step import force_contiguous_inputs
from tercel.utils import console


def test_commands_are_quoted_for_cmd_on_windows(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    command_line = console.format_command("predict", r"runs\first", r"C:\my photos", "a&b")
    assert command_line == r'tercel predict runs\first "C:\my photos" "a&b"'


def test_mps_is_used_only_if_requested(monkeypatch):
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    assert DeviceContext.from_config(DeviceConfig()).device.type != "mps"
    assert DeviceContext.from_config(DeviceConfig(device="mps")).device.type == "mps"


def test_mps_out_of_memory_splits_the_batch():
    def raise_if_large(_, inputs):
        if len(inputs[0]) > 1:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")

    step = make_step("deeplabv3-tiny")
    step.network.register_forward_pre_hook(raise_if_large)
    step(make_random_batch(), 1e-3)
    assert (step.micro_batch_count, step.update.steps) == (2, 1)


@pytest.mark.parametrize("preset_name", ["ppyoloe-tiny", "deeplabv3-tiny"])
def test_norm_and_pooling_layers_can_use_contiguous_layout(preset_name):
    is_contiguous_flags = []

    class LayoutRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "backward" in operator.name() and ("batch_norm" in operator.name() or "pool" in operator.name()):
                is_contiguous_flags.append(args[1].is_contiguous())
            return operator(*args, **kwargs or {})

    reference = create_model(preset_name, 3)
    force_contiguous_inputs(converted_network := copy.deepcopy(reference))
    losses = []
    for network in (reference, converted_network):
        for module in network.modules():
            if isinstance(module, torch.nn.Dropout):
                module.eval()
        losses.append(network(make_random_batch()).total)
    with LayoutRecorder():
        losses[1].backward()
    assert is_contiguous_flags and all(is_contiguous_flags)
    assert_close(*losses, rtol=1e-3, atol=0)
