"""An in-memory cache of downscaled samples."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from tercel.data.transforms.functional import resize
from tercel.masks import Size
from tercel.structures import Sample


class ResizedSampleCache(Sequence[Sample]):
    """A cache of large `samples`, resized to `get_size(size)`. It avoids decoding them in every epoch.

    A sample is large if it has at least one megapixel and at least `min_area_ratio` times its resized area.
    Returned values do not depend on `capacity_gb`.
    """

    def __init__(
        self, samples: Sequence[Sample], get_size: Callable[[Size], Size], capacity_gb: float, min_area_ratio: float = 2
    ) -> None:
        self._samples, self._get_size, self._free_bytes = samples, get_size, capacity_gb * 1e9
        self._min_area_ratio = min_area_ratio
        self._cache: dict[int, Sample] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: Any) -> Any:
        if index in self._cache:
            return self._cache[index]
        sample = self._samples[index]
        height, width = self._get_size(sample.size)
        if sample.size[0] * sample.size[1] < max(self._min_area_ratio * height * width, 1e6):
            return sample
        sample = resize(sample, (height, width))
        arrays = sample.image, sample.label_map, *sample.instances.fields.values()
        with self._lock:
            self._free_bytes -= sum(array.nbytes for array in arrays if array is not None)
            if self._free_bytes >= 0:
                self._cache[index] = sample
        return sample
