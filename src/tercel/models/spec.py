"""The description of a network that is saved with its weights. It does not import torch."""

from dataclasses import dataclass, replace
from typing import Self

from tercel.config import DEFAULT_THRESHOLD, ResizeConfig
from tercel.data.deduplication.provenance import Provenance
from tercel.data.imaging.pixel_mapping import PixelMapping
from tercel.models.config import ModelConfig
from tercel.tasks import OutputType


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The metadata that is needed to rebuild a network and run inference. Field names are serialized."""

    name: str
    architecture: ModelConfig
    """An instance of the `config_type` of the family that has the preset `name`."""
    framing: ResizeConfig
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    """The id of each class in the user's annotation files."""
    colours: tuple[tuple[int, int, int], ...]
    max_detections: int = 100
    """The maximum number of detections per image. Training raises it if an image has more instances."""
    black: float = 0.0
    white: float | None = None
    """`black` and `white` are the pixel values that map to 0 and 255 in images of more than 8 bits."""
    bands: tuple[int, ...] = ()
    """The 1-based indices of the input bands. Empty selects the grayscale band or the first three bands."""
    ignore: int | None = None
    """The pixel value that marks unlabeled pixels in the training label maps."""
    threshold: float | None = None
    """The score threshold with the best F1 on validation, which is the default in prediction."""
    overlapping_classes: tuple[tuple[int, int], ...] | None = ()
    """Pairs of class indices that label the same region in the training data; `predict` keeps both labels for these.
    None if unknown (format 1): `predict` then keeps every label."""
    source: str | None = None
    """The toolkit that trained these weights, if they were imported and Tercel has not trained them since."""
    provenance: Provenance | None = None
    """The images that these weights were trained and validated on. None for imported weights and for format 1."""

    @property
    def output_types(self) -> tuple[OutputType, ...]:
        return self.architecture.output_types

    @property
    def pixel_mapping(self) -> PixelMapping:
        return PixelMapping(None if self.white is None else (self.black, self.white), self.bands)

    def with_pixel_mapping(self, mapping: PixelMapping) -> Self:
        black_level, white_level = mapping.intensity_range or (0.0, None)
        return replace(self, black=black_level, white=white_level, bands=mapping.bands)

    @property
    def default_threshold(self) -> float:
        return DEFAULT_THRESHOLD if self.threshold is None else self.threshold
