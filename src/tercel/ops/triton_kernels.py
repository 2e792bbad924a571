# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs
"""ROIAlign as a matrix product, and greedy NMS, in Triton. Neither synchronizes, so CUDA graphs can capture both.

The public functions match those of `reference_kernels.py`. Kernels omit type hints, which Triton would interpret.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _compute_axis_weights(start, step, bin_index, pixel, size):
    """Return the (bins, pixels) interpolation weights along one axis."""
    weight_sum = tl.zeros((bin_index.shape[0], pixel.shape[0]), tl.float32)
    for sample in tl.static_range(2):
        position = start + (bin_index + (sample + 0.5) / 2) * step
        in_bounds = (position >= -1.0) & (position <= size)
        position = tl.minimum(tl.maximum(position, 0.0), size - 1.0)
        bilinear = tl.maximum(1.0 - tl.abs(position[:, None] - pixel[None, :]), 0.0)
        weight_sum += tl.where(in_bounds[:, None], bilinear, 0.0)
    return weight_sum / 2


@triton.jit
def _get_pixel_range(start, stop, size):
    """Return the first pixel index and the pixel count that [`start`, `stop`] samples on an axis of length `size`."""
    first_pixel = tl.minimum(tl.maximum(tl.floor(start).to(tl.int32), 0), size - 1)
    return first_pixel, tl.minimum(tl.maximum(tl.floor(stop).to(tl.int32) + 1, first_pixel), size - 1) - first_pixel + 1


@triton.jit
def _roi_align_kernel(
    table,
    output,
    boxes,
    planes,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """Multiply one region's (bins, pixels) interpolation weights by one channel block of its pixels, per program."""
    roi = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x1, y1 = tl.load(boxes + roi * 4), tl.load(boxes + roi * 4 + 1)
    x2, y2 = tl.load(boxes + roi * 4 + 2), tl.load(boxes + roi * 4 + 3)
    first_row = tl.load(planes + roi * 3)
    height, width = tl.load(planes + roi * 3 + 1).to(tl.int32), tl.load(planes + roi * 3 + 2).to(tl.int32)
    left, column_count = _get_pixel_range(x1, x2, width)
    top, row_count = _get_pixel_range(y1, y2, height)
    bins = tl.arange(0, BINS)
    bin_pointers = output + (roi * SIZE * SIZE + bins[:, None]) * CHANNELS + channel[None, :]
    bin_mask = (bins[:, None] < SIZE * SIZE) & (channel[None, :] < CHANNELS)
    if BACKWARD:
        grad = tl.load(bin_pointers, mask=bin_mask, other=0.0)
    else:
        total = tl.zeros((BINS, BLOCK), tl.float32)
    for pixel_offset in range(0, column_count * row_count, PIXELS):
        pixel = pixel_offset + tl.arange(0, PIXELS)
        y, x = top + pixel // column_count, left + pixel % column_count
        weights = _compute_axis_weights(y1, (y2 - y1) / SIZE, bins // SIZE, y, height)
        weights *= _compute_axis_weights(x1, (x2 - x1) / SIZE, bins % SIZE, x, width)
        weights = weights.to(output.dtype.element_ty)
        cells = table + (first_row + y * width + x)[:, None] * CHANNELS + channel[None, :]
        cell_mask = (pixel[:, None] < column_count * row_count) & (channel[None, :] < CHANNELS)
        if BACKWARD:
            tl.atomic_add(cells, tl.dot(tl.trans(weights), grad, input_precision="ieee"), mask=cell_mask, sem="relaxed")
        else:
            total += tl.dot(weights, tl.load(cells, mask=cell_mask, other=0.0), input_precision="ieee")
    if not BACKWARD:
        tl.store(bin_pointers, total.to(output.dtype.element_ty), mask=bin_mask)


def get_tile_config(size: int, channels: int, element_size: int) -> tuple[dict[str, int], int]:
    """Return the ROIAlign kernel's constants and warp count, which keep it within 64 KiB of shared memory."""
    bins = max(16, triton.next_power_of_2(size * size))
    block = max(16, math.gcd(channels, 128 if bins <= 64 and element_size == 2 else 32))
    return {"CHANNELS": channels, "SIZE": size, "BINS": bins, "BLOCK": block, "PIXELS": 32}, 4 if bins <= 64 else 8


def _launch_roi_align(table: Tensor, output: Tensor, boxes: Tensor, planes: Tensor, is_backward: bool) -> None:
    roi_count, size, _, channels = output.shape
    constants, warps = get_tile_config(size, channels, output.element_size())
    if roi_count:
        with torch.cuda.device_of(table):  # Triton launches on the current device, not on its tensors' device
            _roi_align_kernel[roi_count, triton.cdiv(channels, constants["BLOCK"])](
                table,
                output,
                boxes.contiguous(),
                planes.contiguous(),
                **constants,
                BACKWARD=is_backward,
                num_warps=warps,
            )


def roi_align(table: Tensor, boxes: Tensor, planes: Tensor, output_size: int) -> Tensor:
    output = table.new_empty(len(boxes), output_size, output_size, table.shape[1])
    _launch_roi_align(table.contiguous(), output, boxes, planes, False)
    return output


def roi_align_backward(
    row_count: int,
    rows: Tensor,
    row_grad: Tensor,
    boxes: Sequence[Tensor],
    planes: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> Tensor:
    table_grad = row_grad.new_zeros(row_count, row_grad.shape[1], dtype=torch.float32)
    table_grad.index_add_(0, rows, row_grad.float())
    for region_boxes, region_planes, grad in zip(boxes, planes, grads, strict=True):
        _launch_roi_align(table_grad, grad.contiguous(), region_boxes, region_planes, True)
    return table_grad.to(row_grad.dtype)


@triton.jit
def _compute_suppression_bits(boxes, bits, iou_threshold, N: tl.constexpr):
    """Set bit j of row i in `bits` if box i overlaps the lower-scoring box j by more than `iou_threshold`."""
    group = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1) * 32 + tl.arange(0, 32)
    word, lane = tl.program_id(2), tl.arange(0, 32)
    column = word * 32 + lane
    box1, box2 = boxes + (group * N + row[:, None]) * 4, boxes + (group * N + column[None, :]) * 4
    ax1, ay1, ax2, ay2 = tl.load(box1), tl.load(box1 + 1), tl.load(box1 + 2), tl.load(box1 + 3)
    bx1, by1, bx2, by2 = tl.load(box2), tl.load(box2 + 1), tl.load(box2 + 2), tl.load(box2 + 3)
    intersection = tl.maximum(tl.minimum(ax2, bx2) - tl.maximum(ax1, bx1), 0.0)
    intersection *= tl.maximum(tl.minimum(ay2, by2) - tl.maximum(ay1, by1), 0.0)
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection
    is_suppressed = (intersection > iou_threshold * union) & (column[None, :] > row[:, None])
    tl.store(bits + (group * N + row) * (N // 32) + word, tl.sum(is_suppressed.to(tl.int32) << lane[None, :], 1))


@triton.jit
def _scan_suppression_bits(bits, removed_words, N: tl.constexpr):
    """Scan one group's `N` boxes in score order, and OR each kept box's row of `bits` into `removed_words`."""
    group = tl.program_id(0).to(tl.int64)
    word_indices = tl.arange(0, N // 32)
    removed_bits = tl.zeros((N // 32,), tl.int32)
    for word_index in range(N // 32):
        current_word = tl.sum(tl.where(word_indices == word_index, removed_bits, 0))
        for lane in tl.static_range(32):
            row = bits + (group * N + word_index * 32 + lane) * (N // 32)
            keep_mask = ((current_word >> lane) & 1) - 1
            removed_bits |= tl.load(row + word_indices) & keep_mask
            current_word |= tl.load(row + word_index) & keep_mask
    tl.store(removed_words + group * (N // 32) + word_indices, removed_bits)


def nms(boxes: Tensor, valid_mask: Tensor, iou_threshold: float) -> Tensor:
    group_count, box_count = valid_mask.shape
    if not valid_mask.numel():
        return valid_mask.clone()
    padded_count = max(64, triton.next_power_of_2(box_count))
    words = padded_count // 32
    boxes = F.pad(boxes.masked_fill(~valid_mask[..., None], 0), (0, 0, 0, padded_count - box_count)).contiguous()
    bits = boxes.new_empty(group_count, padded_count, words, dtype=torch.int32)
    removed_words = boxes.new_empty(group_count, words, dtype=torch.int32)
    with torch.cuda.device_of(boxes):
        _compute_suppression_bits[group_count, words, words](boxes, bits, iou_threshold, padded_count, num_warps=1)
        _scan_suppression_bits[(group_count,)](bits, removed_words, padded_count, num_warps=1)
    lanes = torch.arange(32, device=boxes.device)
    return valid_mask & (((removed_words[..., None] >> lanes) & 1).flatten(1)[:, :box_count] == 0)
