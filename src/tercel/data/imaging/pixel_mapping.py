"""The mapping from stored pixel values to 8-bit RGB input. It is chosen per dataset and saved with the weights."""

import math
from dataclasses import dataclass

from tercel.config import DataConfig
from tercel.errors import ConfigError

IntensityRange = tuple[float, float]
"""The pixel values that map to 0 and to 255."""


@dataclass(frozen=True)
class PixelMapping:
    intensity_range: IntensityRange | None = None
    """Applies to every image that is not uint8. If None, the range is estimated per image."""
    bands: tuple[int, ...] = ()
    """The 1-based indices of the 1 or 3 bands to read. If empty, the gray band or the first three bands."""

    def __post_init__(self) -> None:
        if self.intensity_range and not -math.inf < self.intensity_range[0] < self.intensity_range[1] < math.inf:
            message = f"--intensity-range must be finite, with LOW < HIGH; got {self.intensity_range}."
            raise ConfigError(message, parameter="intensity_range", value=self.intensity_range)
        if self.bands and (len(self.bands) not in (1, 3) or min(self.bands) < 1):
            message = f"--bands must be 1 or 3 band numbers, which are 1-based; got {self.bands}."
            raise ConfigError(message, parameter="bands", value=self.bands)

    def apply_overrides(self, config: DataConfig) -> "PixelMapping":
        """Return this mapping with the `intensity_range` and `bands` that `config` sets."""
        return PixelMapping(config.intensity_range or self.intensity_range, config.bands or self.bands)
