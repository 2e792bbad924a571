"""Validation during a run, and selection of the best checkpoint."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tercel.config import TrainConfig
from tercel.data.collate import collate
from tercel.data.split import Split
from tercel.data.transforms.augment import Augment, SampleRNG
from tercel.evaluation.evaluator import DatasetEvaluator, Scores, get_primary_metric
from tercel.inference.evaluation import EvaluationLoop
from tercel.inference.predictor import Predictor
from tercel.models.base import Network
from tercel.models.passes.fuse import fuse_network
from tercel.runtime.device import DeviceContext
from tercel.structures import Batch
from tercel.training.gradients import stack_normalizers
from tercel.utils.concurrency import prefetch_map


@dataclass
class BestCheckpoint:
    """The best validation result so far. `scores` is empty before the first validation."""

    scores: Scores = field(default_factory=dict)
    step: int = 0
    threshold: float | None = None
    plateau_length: int = 0
    """The number of validations since the primary metric last improved."""
    is_fully_pruned: bool = False
    """Whether the weights had reached the target sparsity. If not, any later result replaces this result."""

    @classmethod
    def from_state_dict(cls, state: dict[str, Any] | None) -> "BestCheckpoint":
        return cls(*(state[key] for key in ("scores", "step", "threshold", "stale", "final"))) if state else cls()

    def state_dict(self) -> dict[str, Any]:
        state = {"scores": self.scores, "step": self.step, "threshold": self.threshold}
        return state | {"stale": self.plateau_length, "final": self.is_fully_pruned}

    def merge_result(self, candidate: "BestCheckpoint") -> "BestCheckpoint":
        """Return the better of this result and `candidate`, with `plateau_length` updated. `candidate` wins a tie."""
        if not (self.scores and self.is_fully_pruned):
            return candidate
        score_gain = get_primary_metric(candidate.scores) - get_primary_metric(self.scores)
        plateau_length = 0 if score_gain > 0 else self.plateau_length + 1
        return replace(candidate if score_gain >= 0 else self, plateau_length=plateau_length, is_fully_pruned=True)


def select_best_checkpoint(initial_result: BestCheckpoint, trained_result: BestCheckpoint) -> BestCheckpoint:
    """Return the validation to save as best.safetensors. Either may be empty; `trained_result` wins a tie."""
    if not (initial_result.scores and trained_result.scores):
        return initial_result if initial_result.scores else trained_result
    is_initial_better = get_primary_metric(initial_result.scores) > get_primary_metric(trained_result.scores)
    return initial_result if initial_result.is_fully_pruned and is_initial_better else trained_result


class Validator:
    def __init__(self, split: Split, config: TrainConfig, device_context: DeviceContext) -> None:
        self._split, self._device_context, self._distributed = split, device_context, device_context.distributed
        self._loop = EvaluationLoop(split, config.cache_gb * 0.2)

    def evaluate_network(self, network: Network) -> DatasetEvaluator:
        """Return the evaluator of the predictions of `network`. It holds all images on rank 0 only."""
        return self._loop.run(Predictor(network, self._device_context), distributed=self._distributed)

    @torch.no_grad()
    def compute_loss(self, network: Network) -> float | None:
        """Return, on rank 0, the training loss over all images as one batch, without augmentation.

        Each image has a fixed seed, so the value depends only on the weights.
        """
        context, transform, image_sums = self._device_context, Augment(network.framing, "none"), []
        indices = range(len(self._split))[self._distributed.rank :: self._distributed.world_size]

        def load_batch(index: int) -> Batch:
            sample = transform(self._split[index], SampleRNG([index], 0, self._split))
            return collate([sample], size_divisibility=network.framing.size_divisibility)

        network = fuse_network(network, context.dtype).to(context.device)
        for index, batch in zip(indices, prefetch_map(load_batch, indices), strict=True):
            context.set_seed(index)
            with context.autocast():
                losses = network(batch.to(context.device))
            terms, normalizers = torch.stack([*losses.losses.values()]), stack_normalizers(losses)
            image_sums.append(torch.stack([terms * normalizers.clamp(min=1), normalizers]).cpu())
        gathered_sums = [row for rank_sums in self._distributed.gather_object(image_sums) for row in rank_sums]
        if not gathered_sums:
            return None
        sums, normalizers = torch.stack(gathered_sums).sum(0)
        return float((sums / normalizers.clamp(min=1)).sum())
