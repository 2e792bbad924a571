"""Compare the reference and Triton kernels with torchvision. Without a GPU, Triton runs in its interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torchvision import ops

from tercel.ops import backend, nms, roi_align

HAS_GPU = torch.cuda.is_available()


@pytest.fixture(params=["reference", "triton"])
def device(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr(backend, "has_triton", lambda device: request.param == "triton")
    return "cuda" if HAS_GPU else "cpu"


def make_random_boxes(*shape, coordinate_range=30.0, max_size=15.0):
    top_left = torch.rand(*shape, 2) * coordinate_range - 3
    return torch.cat([top_left, top_left + torch.rand(*shape, 2) * max_size], -1)


@pytest.mark.parametrize(
    ("box_count", "channels", "dtype"), [(0, 16, torch.float32), (6, 24, torch.float32), (3, 32, torch.float16)]
)
def test_pooling_and_its_gradient_match_torchvision(device, box_count, channels, dtype):
    images = torch.randn(2, channels, 20, 28).to(dtype).double().requires_grad_()
    boxes, image_index = make_random_boxes(box_count), torch.randint(2, (box_count,))
    boxes[:1] = torch.tensor([5.0, 5, 5, 5])
    boxes[1:2] = torch.tensor([-9.0, -9, 40, 30])
    row_indices = torch.randint(2 * 20 * 28, (box_count * 2,))
    rois = torch.cat([image_index[:, None], boxes], 1).double()
    expected = [images.permute(0, 2, 3, 1).flatten(0, 2)[row_indices]]
    expected += [ops.roi_align(images, rois, size, 1.0, 2, aligned=True).permute(0, 2, 3, 1) for size in (7, 14)]
    grads = [torch.randn_like(tensor).to(dtype) for tensor in expected]
    torch.autograd.backward(expected, [grad.double() for grad in grads])

    table = images.detach().permute(0, 2, 3, 1).flatten(0, 2).to(device, dtype).requires_grad_()
    planes = torch.stack([image_index * 20 * 28, image_index * 0 + 20, image_index * 0 + 28], 1).to(device)
    actual = roi_align.pool_features(
        table, row_indices.to(device), *(roi_align.Regions(boxes.to(device) - 0.5, planes, size) for size in (7, 14))
    )
    torch.autograd.backward(actual, [grad.to(device) for grad in grads])
    tolerance = {"atol": 5e-5, "rtol": 1e-5} if dtype == torch.float32 else {"atol": 2e-2, "rtol": 5e-3}
    assert_close([tensor.cpu().double() for tensor in actual], expected, **tolerance)
    assert_close(table.grad.cpu().double(), images.grad.permute(0, 2, 3, 1).flatten(0, 2), **tolerance)


@pytest.mark.parametrize("box_count", [0, 1, 33, 100])
def test_nms_matches_torchvision(device, box_count):
    boxes, valid_mask = (
        make_random_boxes(2, box_count, coordinate_range=8) + torch.tensor([0, 0, 6, 6]),
        torch.rand(2, box_count) < 0.8,
    )
    keep_mask = nms.nms(boxes.to(device), valid_mask.to(device), 0.5).cpu()
    for group, group_valid_mask, group_keep_mask in zip(boxes, valid_mask, keep_mask, strict=True):
        index = group_valid_mask.nonzero()[:, 0]
        assert group_keep_mask.nonzero()[:, 0].tolist() == index[ops.nms(group[index], -index.float(), 0.5)].tolist()


@pytest.mark.parametrize("coordinate_range", [5, 30, 300])
def test_early_exit_keeps_the_same_proposals(coordinate_range):
    boxes = make_random_boxes(2, 3, 200, coordinate_range=coordinate_range, max_size=6) + torch.tensor([0, 0, 10, 10])
    logits = torch.randn(2, 3, 200).sort(descending=True).values
    logits[:, 2, 150:] = -torch.inf
    actual, valid_mask = nms.select_top_proposals(boxes, logits, 0.7, 60)
    for image_index in range(2):
        is_finite = logits[image_index].flatten().isfinite()
        candidates = boxes[image_index].flatten(0, 1)[is_finite]
        kept_indices = ops.batched_nms(
            candidates, logits[image_index].flatten()[is_finite], torch.arange(3).repeat_interleave(200)[is_finite], 0.7
        )
        assert_close(actual[image_index][valid_mask[image_index]], candidates[kept_indices[:60]])


def test_nms_passes_opcheck(device):
    boxes, valid_mask = make_random_boxes(2, 9).to(device), torch.rand(2, 9, device=device) < 0.8
    torch.library.opcheck(nms.nms, (boxes, valid_mask, 0.5))


def test_roi_align_operators_pass_opcheck(device):
    with torch.device(device):
        table, boxes, planes = (
            torch.randn(30, 16),
            make_random_boxes(2, coordinate_range=5),
            torch.tensor([[0, 5, 6]] * 2),
        )
        levels, sources = [table.T.reshape(1, 16, 5, 6)], torch.zeros(2, 2, dtype=torch.int64)
        rows, row_grad, grad = torch.tensor([3, 7]), torch.randn(2, 16), torch.randn(2, 2, 2, 16)
    for export_inputs in (([], None), (levels, sources)):
        torch.library.opcheck(roi_align.roi_align, (table, boxes, planes, 2, *export_inputs))
    torch.library.opcheck(roi_align.roi_align_backward, (30, rows, row_grad, [boxes], [planes], [grad]))


def test_classes_do_not_suppress_each_other():
    boxes, labels = make_random_boxes(1, 80, coordinate_range=6) + torch.tensor([3, 3, 9, 9]), torch.randint(4, (1, 80))
    scores = torch.rand(1, 80).sort(descending=True).values
    kept_scores, index = nms.batched_nms(boxes, scores, labels, 0.5, 80)
    assert index[kept_scores > 0].tolist() == ops.batched_nms(boxes[0], scores[0], labels[0], 0.5).tolist()


COMPILE_SCRIPT = """
import itertools, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from tercel.ops import triton_kernels as kernels

def get_shared_memory_size(kernel, signature, constants, warps):
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    return triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": warps}).metadata.shared

for capability, half_dtype in ((75, "fp16"), (86, "bf16"), (90, "bf16")):
    for dtype, size, backward in itertools.product((half_dtype, "fp32"), (7, 14), (False, True)):
        constants, warps = kernels.get_tile_config(size, 256, 4 if dtype == "fp32" else 2)
        types = {"table": "*fp32" if backward else "*" + dtype, "output": "*" + dtype}
        types |= {"boxes": "*fp32", "planes": "*i64"}
        print(get_shared_memory_size(kernels._roi_align_kernel, types, constants | {"BACKWARD": backward}, warps))
    types = {"boxes": "*fp32", "bits": "*i32", "iou_threshold": "fp32"}
    print(get_shared_memory_size(kernels._compute_suppression_bits, types, {"N": 2048}, 1))
    types = {"bits": "*i32", "removed_words": "*i32"}
    print(get_shared_memory_size(kernels._scan_suppression_bits, types, {"N": 2048}, 1))
"""


@pytest.mark.slow
def test_kernels_compile_for_three_gpu_generations(tmp_path):
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    output = subprocess.check_output(
        [sys.executable, "-c", COMPILE_SCRIPT], env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}
    )
    shared_memory_sizes = [int(line) for line in output.split()]
    assert len(shared_memory_sizes) == 30 and max(shared_memory_sizes) <= 65536
