"""Pad samples into a `Batch`. Image sizes and instance counts are rounded up, so that few distinct shapes occur."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike

from tercel.data.transforms.functional import DEFAULT_SIZE_DIVISIBILITY
from tercel.errors import DataError
from tercel.masks import Size
from tercel.structures import IGNORE_INDEX, Batch, Instances, Sample
from tercel.structures.fields import Array

MIN_PADDED_SIDE = 64
"""Ensures that BatchNorm has more than one value per channel on the coarsest feature level."""
MIN_PADDED_INSTANCE_COUNT = 8


def get_padded_size(*sizes: Size, size_divisibility: int = DEFAULT_SIZE_DIVISIBILITY) -> Size:
    """Return the smallest multiple of `size_divisibility` per axis that covers `sizes` and `MIN_PADDED_SIDE`."""
    max_sides = (max(MIN_PADDED_SIDE, *sides) for sides in zip(*sizes, strict=True))
    height, width = (-(-side // size_divisibility) * size_divisibility for side in max_sides)
    return height, width


def get_padded_instance_count(instance_count: int) -> int:
    """Round `instance_count` up to a power of two that is at least `MIN_PADDED_INSTANCE_COUNT`."""
    return max(MIN_PADDED_INSTANCE_COUNT, 1 << max(instance_count - 1, 0).bit_length())


def collate(
    samples: Sequence[Sample], pin_memory: bool = False, size_divisibility: int = DEFAULT_SIZE_DIVISIBILITY
) -> Batch:
    """Pad and stack `samples`, with every instance field. `pin_memory` allocates page-locked memory."""
    tensors: dict[str, torch.Tensor] = {}

    def allocate_array(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        # NumPy writes all values: a torch operator would start an OpenMP thread pool in each loader thread.
        tensors[name] = torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), pin_memory=pin_memory)
        return tensors[name].numpy()

    sizes, instances = [sample.size for sample in samples], [sample.instances for sample in samples]
    shape = (len(samples), *get_padded_size(*sizes, size_divisibility=size_divisibility))
    images = [_validate_image(sample.image) for sample in samples]
    _pad_images(images, sizes, allocate_array("images", (*shape, 3), np.uint8), 0)
    if any(sample.label_map is not None for sample in samples):
        label_maps = [sample.label_map for sample in samples]
        _pad_images(label_maps, sizes, allocate_array("label_map", shape, np.int16), IGNORE_INDEX)
    allocate_array("sizes", (len(samples), 2), np.int64)[:] = sizes
    fields = Instances.pad(instances, get_padded_instance_count(max(map(len, instances))), allocate_array)
    boxes, crowd = fields["boxes"], fields["crowd"]
    allocate_array("valid", crowd.shape, bool)[:] = ~crowd & (boxes[..., 2:] > boxes[..., :2]).all(2)
    return Batch.from_tensors(tensors | {"images": tensors["images"].permute(0, 3, 1, 2)})


def _pad_images(images: Sequence[Array | None], sizes: Sequence[Size], out: Array, fill_value: int) -> None:
    """Copy `images[i]` to the top left of `out[i]`, and pad the remainder with `fill_value`."""
    for image, (height, width), padded_image in zip(images, sizes, out, strict=True):
        padded_image[:height, :width] = fill_value if image is None else image
        padded_image[height:] = padded_image[:height, width:] = fill_value


def _validate_image(image: Array) -> Array:
    """Return `image` after checking its dtype and shape, because it may come from a user's transform."""
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        message = f"`sample.image` must be uint8 with shape (H, W, 3); got {image.dtype} with shape {image.shape}."
        raise DataError(message, parameter="image", value=image.shape)
    return image
