"""A network's output for a batch, in input pixels, and its conversion to one `Prediction` per image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tercel.data.transforms.functional import resize_label_map
from tercel.masks import Size
from tercel.ops.masked import gather_rows
from tercel.ops.nms import batched_nms
from tercel.structures import CoordinateTransform, Instances, Prediction

SEMANTIC_LOGITS = "semantic_logits"


@dataclass(frozen=True, eq=False)
class ModelOutput:
    """A network's predictions for a batch: instances, semantic logits, or both."""

    instances: dict[str, Tensor] = field(default_factory=dict)
    """(B, D, ...) tensors by instance field name, with at least `boxes`, `scores` and `labels` if there are any.

    Instances are sorted by descending score, and a score of 0 marks padding.
    """
    semantic_logits: Tensor | None = None
    """(B, classes, H, W) over the padded input. Any scores whose argmax is the class index are accepted."""

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "ModelOutput":
        """Build a `ModelOutput` from the named `tensors` that `get_tensors` returns."""
        instances = {name: tensor for name, tensor in tensors.items() if name != SEMANTIC_LOGITS}
        return cls(instances, tensors.get(SEMANTIC_LOGITS))

    def get_tensors(self) -> dict[str, Tensor]:
        """Return every tensor by name."""
        return self.instances | ({} if self.semantic_logits is None else {SEMANTIC_LOGITS: self.semantic_logits})

    def select_instances(self, nms_iou: float | None, limit: int) -> "ModelOutput":
        """Keep the top `limit` instances of each image, after per-class NMS unless `nms_iou` is None."""
        if nms_iou is None:
            return replace(self, instances={name: tensor[:, :limit] for name, tensor in self.instances.items()})
        boxes, scores, labels = (self.instances[name] for name in ("boxes", "scores", "labels"))
        scores, index = batched_nms(boxes, scores, labels, nms_iou, limit)
        instances = {name: gather_rows(tensor, index) for name, tensor in self.instances.items()}
        return replace(self, instances=instances | {"scores": scores})

    def to_predictions(self, templates: Sequence[Prediction], input_sizes: Sequence[Size]) -> list[Prediction]:
        """Return one `Prediction` per entry of `templates`, rescaled from `input_sizes` to the original image size."""
        fields = {name: tensor.cpu().numpy() for name, tensor in self.instances.items()}
        logits = self.semantic_logits
        label_maps = None if logits is None else logits.max(1).indices.to(torch.int16).cpu().numpy()
        predictions = []
        for index, (prediction, (height, width)) in enumerate(zip(templates, input_sizes, strict=True)):
            if fields:
                padded = Instances({name: values[index] for name, values in fields.items()})
                transform = CoordinateTransform.from_resize((height, width), prediction.size)
                instances = padded.select(padded.fields["scores"] > 0).transform(transform).clip(prediction.size)
                prediction = prediction.with_instances(instances)
            if label_maps is not None:
                label_map = resize_label_map(label_maps[index, :height, :width], prediction.size)
                prediction = replace(prediction, label_map=label_map)
            predictions.append(prediction)
        return predictions
