"""A model's result for one image."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tercel import drawing
from tercel.errors import ConfigError, format_count, require_extra
from tercel.masks import Patch, Rle, Size, encode_patch, paste_crop
from tercel.structures.fields import Array
from tercel.structures.instances import InstancesMixin

if TYPE_CHECKING:
    from pathlib import Path

    import supervision
    from PIL import Image


class ClassNames(list[str]):
    """A list of class names. Comparison with one `str` is elementwise and returns a boolean mask, as in NumPy."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([name == other for name in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


def _resolve_indices(key: Any, instance_count: int) -> NDArray[np.int64]:
    """Return the (K,) indices that `key` selects. Reject keys that NumPy reads as a new axis or an empty selection."""
    if isinstance(key, tuple) and len(key) == 1:  # as np.nonzero returns
        key = key[0]
    if isinstance(key, slice) or key is Ellipsis:
        return np.arange(instance_count)[key]
    array = np.asarray(key)
    if array.dtype == bool and array.shape == (instance_count,):
        return np.flatnonzero(array)
    is_integer = array.dtype.kind in "iu" or (array.size == 0 and array.dtype != bool)
    if is_integer and array.ndim <= 1 and not isinstance(key, tuple):
        return np.arange(instance_count)[np.atleast_1d(array).astype(np.int64)]
    message = (
        f"A Prediction index must be an integer, a slice, a list of integers or a boolean mask of shape "
        f"({instance_count},); got {key!r:.80} (shape {array.shape}). To select by class, use "
        'prediction[prediction.names == "cat"] or prediction[np.isin(prediction.names, ["cat", "dog"])].'
    )
    raise ConfigError(message, parameter="key", value=key)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Prediction(InstancesMixin):
    """A model's result for one image, sorted by descending score. Indexing selects instances, as in NumPy."""

    size: Size
    """The image's (height, width)."""
    classes: Sequence[str]
    """The model's class names."""
    boxes: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    """(N, 4) xyxy boxes in pixels of the original image."""
    scores: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    """(N,) confidence scores in [0, 1]."""
    labels: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    """(N,) indices into `classes`."""
    mask_crops: NDArray[np.float32] | None = None
    """(N, M, M) mask probabilities, each aligned to its box."""
    label_map: NDArray[np.int16] | None = None
    """(H, W) indices into `classes`, from a semantic model."""
    colours: Sequence[drawing.Color] = ()
    """The color of each class in `label_map`."""
    image: NDArray[np.uint8] | None = None
    path: Path | None = None
    """The source file of the image."""
    frame: int | None = None
    """The 0-based index of the frame in a video, or of the page in a multi-page file."""
    extra_fields: Mapping[str, Array] = field(default_factory=dict)
    """Other per-instance arrays, by their names in `FIELD_TYPES`."""

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, key: Any) -> Prediction:
        return self.with_instances(self.instances.select(_resolve_indices(key, len(self))))

    def __repr__(self) -> str:
        content = "a label map" if self.label_map is not None else format_count(len(self), "object")
        return f"Prediction({content} in {self.size[1]}×{self.size[0]} pixels)"

    @property
    def names(self) -> ClassNames:
        """The class name of each instance, as a list. `names == "cat"` returns a boolean mask for indexing."""
        return ClassNames(self.classes[label] for label in self.labels)

    @property
    def masks(self) -> NDArray[np.bool_] | None:
        """(N, H, W) binary masks, computed on each access. `rles()` needs much less memory for large images."""
        if self.mask_crops is None:
            return None
        masks = np.zeros((len(self), *self.size), bool)
        for mask, (pixels, left, top) in zip(masks, self.patches(), strict=True):
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return masks

    def rles(self) -> list[Rle]:
        """Return each mask in COCO's compressed run-length encoding."""
        return [encode_patch(patch, self.size) for patch in self.patches()]

    def patches(self) -> Iterator[Patch]:
        """Yield (pixels, left, top) for each mask: its binary pixels within the box, and their offset in the image."""
        if self.mask_crops is not None:
            yield from (paste_crop(crop, box, self.size) for crop, box in zip(self.mask_crops, self.boxes, strict=True))

    def to_numpy(self) -> NDArray[Any]:
        """Return (N, 6) rows of x1, y1, x2, y2, score and label, or a semantic model's `label_map`."""
        if self.label_map is not None:
            return self.label_map
        return np.column_stack([self.boxes, self.scores, self.labels]).astype(np.float32)

    def to_supervision(self) -> supervision.Detections:
        """Return supervision's `Detections`. A `label_map` is converted to one mask per class that occurs in it."""
        require_extra("supervision", "to_supervision()", "supervision")
        import supervision

        if self.label_map is None:
            boxes, masks, scores, labels = self.boxes, self.masks, self.scores, self.labels
        else:
            labels, scores = np.unique(self.label_map).astype(np.int64), None
            masks = self.label_map == labels[:, None, None]
            boxes = supervision.mask_to_xyxy(masks).astype(np.float32)
        names = np.array(self.classes)[labels]
        return supervision.Detections(boxes, masks, scores, labels, data={"class_name": names})

    def draw(self) -> Image.Image:
        """Return the image with the predicted label map, masks and boxes drawn on it."""
        image = np.zeros((*self.size, 3), np.uint8) if self.image is None else self.image
        if self.label_map is not None:
            image = drawing.draw_label_map(image, self.label_map, self.colours)
        captions = [f"{name} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True)]
        return drawing.draw_boxes(drawing.draw_masks(image, self.patches()), self.boxes, self.labels, captions)

    def _repr_jpeg_(self) -> bytes:
        buffer = io.BytesIO()
        self.draw().save(buffer, "JPEG", quality=90)
        return buffer.getvalue()


def to_paddle(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Convert predictions to PaddleDetection's output format.

    Args:
        predictions: One prediction per image.

    Returns:
        `bbox`, the (N, 6) rows of label, score and xyxy box for all images, and `bbox_num`, the row count per image.
    """
    rows = [np.column_stack([prediction.labels, prediction.scores, prediction.boxes]) for prediction in predictions]
    bbox = np.concatenate([np.zeros((0, 6)), *rows]).astype(np.float32)
    return {"bbox": bbox, "bbox_num": np.array([len(prediction) for prediction in predictions], np.int32)}
