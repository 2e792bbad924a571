"""The threaded data loader. It starts no process, so nothing is pickled and scripts need no `__main__` guard."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch.distributed
from numpy.typing import NDArray

from tercel.config import DataConfig, TrainConfig
from tercel.data.collate import collate
from tercel.data.dataset import Dataset
from tercel.data.sample_cache import ResizedSampleCache
from tercel.data.split import Split
from tercel.data.transforms.augment import Augment, SampleRNG, Transform
from tercel.errors import ConfigError
from tercel.structures import Batch, Sample
from tercel.utils.concurrency import get_default_worker_count, prefetch_map

GROUPING_WINDOW_BATCHES = 32
"""Images are grouped by aspect ratio within windows of this many batches."""


class Loader:
    """An iterable of padded batches. Each iteration is a new epoch, whose batches depend only on `seed` and `epoch`.

    Args:
        samples: A split of a `Dataset`, or any sequence of (image, boxes, labels[, masks]).
        batch_size: The number of images per batch. Under `torch.distributed` it is the total over all ranks, and a
            batch that is not divisible by the world size is padded with repeats of its images.
        transform: A function `transform(sample, rng)` that returns a `Sample`, such as an `Augment`.
        shuffle: Whether to shuffle each epoch and group images of similar aspect ratio.
        seed: The seed of shuffling and of `rng`.
        workers: The number of loading threads. Default: the CPU count, at most 8.
        pin_memory: Whether to allocate batches in page-locked memory, for asynchronous copies to a GPU.
        cache_gb: The memory limit, in gigabytes, of the cache of large images that an `Augment` downscales.
    """

    def __init__(
        self,
        samples: Split | Sequence[Any],
        batch_size: int,
        *,
        transform: Transform | None = None,
        shuffle: bool = True,
        seed: int = 0,
        workers: int | None = None,
        pin_memory: bool = False,
        cache_gb: float = TrainConfig.cache_gb,
    ) -> None:
        if isinstance(samples, Dataset):
            message = '`samples` must be one split of a dataset, such as data["train"]; got a Dataset.'
            raise ConfigError(message, parameter="samples", value=samples.root)
        self.split = samples if isinstance(samples, Split) else Dataset.read(samples, DataConfig())["train"]
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.rank = torch.distributed.get_rank() if is_distributed else 0
        self.world_size = torch.distributed.get_world_size() if is_distributed else 1
        if batch_size < 1:
            message = f"`batch_size` must be at least 1; got {batch_size}."
            raise ConfigError(message, parameter="batch_size", value=batch_size)
        self.batch_size, self.transform, self.shuffle, self.seed = batch_size, transform, shuffle, seed
        self.workers, self.pin_memory = workers or get_default_worker_count(), pin_memory
        self.epoch = 0
        """The epoch of the next iteration."""
        self._samples: Sequence[Sample] = self.split
        if isinstance(transform, Augment) and not self.split.is_from_python:
            self._samples = ResizedSampleCache(self.split, transform.useful_size, cache_gb)

    def __len__(self) -> int:
        return -(-len(self.split) // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        self.epoch += 1
        return self.batches(self.epoch - 1)

    def batches(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """Yield the batches of one epoch.

        Args:
            epoch: The 0-based epoch index.
            start: The number of initial batches to skip.
        """
        steps = islice(enumerate(self._get_batch_indices(epoch)), start, None)
        return prefetch_map(partial(self._load_batch, epoch), steps, workers=self.workers)

    def _get_batch_indices(self, epoch: int) -> list[NDArray[np.int64]]:
        """Return the sample indices of each batch of `epoch`, grouped by aspect ratio to reduce padding."""
        rng, sample_count, batch_size = np.random.default_rng([self.seed, epoch]), len(self.split), self.batch_size
        order = np.arange(sample_count)
        if self.shuffle:
            order = rng.permutation(sample_count)
            # The incomplete last batch is not grouped, so that every image is equally likely to be in it.
            grouped_count = sample_count // batch_size * batch_size
            heights, widths = self.split.sizes[order[:grouped_count]].T
            log_ratios = np.log(widths / heights) + rng.uniform(-0.1, 0.1, grouped_count)
            ratio_order = np.lexsort((log_ratios, np.arange(grouped_count) // (batch_size * GROUPING_WINDOW_BATCHES)))
            order[:grouped_count] = rng.permutation(order[ratio_order].reshape(-1, batch_size)).ravel()
        return [order[start : start + batch_size] for start in range(0, sample_count, batch_size)]

    def _load_batch(self, epoch: int, step_and_indices: tuple[int, NDArray[np.int64]]) -> Batch:
        step, indices = step_and_indices
        batch_uniform = np.random.default_rng([self.seed, epoch, step, 1]).random()
        shard = np.resize(indices, -(-len(indices) // self.world_size) * self.world_size)[self.rank :: self.world_size]
        samples = [self._load_sample(epoch, index, batch_uniform) for index in shard.tolist()]
        if isinstance(self.transform, Augment):
            return collate(samples, self.pin_memory, self.transform.framing.size_divisibility)
        return collate(samples, self.pin_memory)

    def _load_sample(self, epoch: int, index: int, batch_uniform: float) -> Sample:
        try:
            sample = self._samples[index]
            if self.transform:
                sample = self.transform(sample, SampleRNG([self.seed, epoch, index, 2], batch_uniform, self._samples))
        except Exception as error:
            error.add_note(f"While loading {self.split.records[index].name}")
            raise
        return sample
