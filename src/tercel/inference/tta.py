"""Test-time augmentation: prediction on rescaled and flipped views of an image, and averaging of the results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch.nn.functional as F

from tercel.data.transforms import functional
from tercel.inference.merging import merge_instances
from tercel.masks import Size
from tercel.models.outputs import ModelOutput
from tercel.structures import CoordinateTransform, Instances, Prediction, Sample


@dataclass(frozen=True)
class AugmentedBatch:
    """A batch of images, with the augmentations and the network settings to apply to them."""

    run_network: Callable[[list[Sample], float | None, int], ModelOutput]
    samples: list[Sample]
    input_sizes: list[Size]
    """The network input size of each sample at scale 1."""
    augmentations: list[tuple[float, bool]]
    threshold: float | None
    limit: int

    def run_views(self) -> Iterator[tuple[ModelOutput, list[Size], bool]]:
        """Yield the network's output, the size of each view and whether it is flipped, for each augmentation."""
        for scale, is_flipped in self.augmentations:
            sizes = [functional.scale_size(size, scale) for size in self.input_sizes]
            views = list(map(functional.resize, self.samples, sizes))
            views = list(map(functional.horizontal_flip, views)) if is_flipped else views
            yield self.run_network(views, self.threshold, self.limit), sizes, is_flipped


def predict_mean_instances(templates: list[Prediction], batch: AugmentedBatch) -> list[Prediction]:
    """Return `templates` with the instances of `batch`, averaged over its views."""
    views: list[list[Instances]] = [[] for _ in templates]
    # A detection that scores below the threshold in one view still contributes to the mean.
    for output, sizes, is_flipped in replace(batch, threshold=batch.threshold and batch.threshold / 4).run_views():
        for image_views, view in zip(views, output.to_predictions(templates, sizes), strict=True):
            flip_transform = CoordinateTransform.from_horizontal_flip(view.size[1])
            image_views.append(view.instances.transform(flip_transform) if is_flipped else view.instances)
    predictions = map(average_instances, templates, views)
    return [prediction[prediction.scores > (batch.threshold or 0)][: batch.limit] for prediction in predictions]


def average_instances(template: Prediction, views: Sequence[Instances]) -> Prediction:
    """Merge whole-image `views`. An instance's score is its mean over the views, with 0 where it is not detected."""
    bounds = np.full((len(views), 4), np.inf, np.float32)
    return merge_instances(template, views, bounds, np.zeros(4), average_scores=True)


def predict_mean_label_maps(templates: list[Prediction], batch: AugmentedBatch) -> list[Prediction]:
    """Return `templates` with the argmax of the mean class probabilities. The batch size is 1, to limit memory."""
    predictions = []
    for template, sample, size in zip(templates, batch.samples, batch.input_sizes, strict=True):
        score_sum = None
        for output, [(height, width)], is_flipped in replace(batch, samples=[sample], input_sizes=[size]).run_views():
            assert output.semantic_logits is not None
            scores = F.interpolate(output.semantic_logits[..., :height, :width], size, mode="bilinear").softmax(1)
            scores = scores.flip(3) if is_flipped else scores
            score_sum = scores.float() if score_sum is None else score_sum.add_(scores)
        predictions += ModelOutput(semantic_logits=score_sum).to_predictions([template], [size])
    return predictions
