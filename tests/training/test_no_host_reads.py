"""The GPU code path of a training step never synchronizes with the host. No GPU is needed to check this.

The networks use static shapes, and the Triton wrappers run as on CUDA, with only the kernel launches stubbed. There are
two passes under `HostReadDetector`: meta tensors reveal host operands, and CPU tensors reveal tensors built from lists.
"""

from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch
from support.batches import FAMILIES, make_random_batch, make_step
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tercel.ops import backend
from tercel.ops.nms import nms
from tercel.runtime.device import DeviceContext
from tercel.training.optimizer import OptimizerStep

HOST_READ_OPERATORS = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "nonzero",
    "masked_select",
    "equal",
    "lift_fresh",
    "prod",
    "bincount",
    "_unique2",
}


TRITON_ARGUMENT_COUNTS = {"nms": 3, "roi_align": 4, "roi_align_backward": 6}
"""The number of leading arguments that each custom operator passes to its Triton wrapper."""


class HostReadError(AssertionError):
    pass


class HostReadDetector(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.calls = device, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        op_name = func.overloadpacket.__name__
        if func.namespace == "tercel":  # A custom operator is opaque to a dispatch mode, so call its wrapper directly.
            with self:
                return getattr(backend.get_kernels(args[1].device), op_name)(*args[: TRITON_ARGUMENT_COUNTS[op_name]])
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_indexing = op_name.startswith(("index_put", "_index_put")) or op_name == "index"
        if op_name in HOST_READ_OPERATORS or (
            is_indexing and any(index is not None and index.dtype == torch.bool for index in args[1])
        ):
            raise HostReadError(func)
        result = func(*args, **kwargs or {})
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        # Python numbers reach some operators wrapped as CPU scalars; those are constants of the graph.
        if any(tensor.device.type != self.device and tensor.ndim for tensor in tensors + outputs):
            raise HostReadError(f"{func} has an input or output tensor that is not on device {self.device!r}")
        self.calls.append((op_name, [tensor.shape for tensor in outputs]))
        return result


@pytest.fixture
def launched_kernels(monkeypatch):
    pytest.importorskip("triton")
    from tercel.ops import triton_epilogue, triton_kernels

    kernel_names = set()
    monkeypatch.setattr(backend, "has_triton", lambda device: True)
    for name in ("_roi_align_kernel", "_compute_suppression_bits", "_scan_suppression_bits"):
        monkeypatch.setattr(
            triton_kernels, name, defaultdict(lambda name=name: lambda *_, **__: kernel_names.add(name))
        )
    monkeypatch.setattr(triton_epilogue, "_launch_kernel", lambda *_, **__: None)
    return kernel_names


@pytest.mark.parametrize(
    ("preset_name", "progress"),
    [(name, 1) for name in FAMILIES] + [("ppyoloe-tiny", 0), ("ppyoloeplus-s", 1), ("maskrcnn-r50v2", 1)],
)
@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_forward_and_backward_have_no_host_reads(preset_name, progress, device, launched_kernels, monkeypatch):
    monkeypatch.setattr(backend, "requires_static_shapes", lambda device: True)
    monkeypatch.setattr(DeviceContext, "autocast", lambda self: nullcontext())
    monkeypatch.setattr(OptimizerStep, "_build_optimizer", lambda self: None)  # Fused optimizers reject meta tensors.
    step = make_step(preset_name, device=device)
    step.network.set_progress(progress)
    batch = make_random_batch(((64, 96), 200), ((80, 70), 0)).to(device)
    with HostReadDetector(device) as detector:
        step.executor.run_forward_backward(batch)
    assert sum(name == "convolution_backward" for name, _ in detector.calls) > 10
    assert len(launched_kernels) == (3 if "rcnn" in preset_name else 0)


@pytest.mark.parametrize("settings", [{}, {"optimizer": "sgd", "clip_value": 1.0}, {"precision": "fp16"}])
def test_update_has_no_host_reads(settings):
    step = make_step("fasterrcnn-tiny", **settings)
    with HostReadDetector("cpu") as detector:
        step.update()
    assert any(name.startswith("_fused_") for name, _ in detector.calls)


@pytest.mark.parametrize(
    "read_on_host",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x[:, [0, 2]],
        lambda x: x + torch.tensor([1.0, 2, 3]).to(x.device),
        lambda x: x.new_tensor([1.0]),
        lambda x: x.__setitem__(x > 0, x.sum()),
        lambda x: x.prod(),
    ],
)
def test_host_read_detector_raises_on_host_reads(read_on_host):
    with pytest.raises(HostReadError):
        for device in ("meta", "cpu"):
            with HostReadDetector(device):
                read_on_host(torch.zeros(2, 3, device=device))


def test_host_read_detector_raises_in_a_triton_wrapper(launched_kernels, monkeypatch):
    monkeypatch.setattr(
        "tercel.ops.triton_kernels.nms", lambda boxes, valid_mask, _: valid_mask & bool(valid_mask.any())
    )
    boxes, valid_mask = torch.zeros(1, 2, 4), torch.ones(1, 2, dtype=torch.bool)
    with pytest.raises(HostReadError), HostReadDetector("cpu"):
        nms(boxes, valid_mask, 0.5)
