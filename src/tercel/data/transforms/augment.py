"""The built-in augmentation, and the random number generator that is passed to every transform."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import cv2
import numpy as np

from tercel.config import AugmentStrength, ResizeConfig
from tercel.data.transforms import functional
from tercel.errors import make_unknown_choice_error
from tercel.masks import Size
from tercel.structures import Sample

LARGE_JITTER_SCALES = 0.4, 2.0
MOSAIC_SCALES = 0.5, 1.2
MOSAIC_PROBABILITY = 0.5


class SampleRNG(np.random.Generator):
    """A NumPy generator seeded from (seed, epoch, sample index), with access to the loader's batch and split."""

    def __init__(self, seed: Sequence[int], batch_uniform: float, samples: Sequence[Sample]) -> None:
        super().__init__(np.random.PCG64(seed))
        self.batch_uniform = batch_uniform
        """A uniform random number in [0, 1) that is equal for all samples of a batch, on every rank."""
        self._samples = samples

    def draw_sample(self) -> Sample:
        """Return a random sample of the same split."""
        return self._samples[int(self.integers(len(self._samples)))]


Transform = Callable[[Sample, SampleRNG], Sample]


@dataclass(frozen=True)
class Augment:
    """A transform that resizes samples to a network's input size and augments them.

    Args:
        framing: The network's resize policy, `network.framing`. A `Loader` pads to its `size_divisibility`.
        strength: "none" only resizes or crops. "light" adds scale jitter and horizontal flips. "strong" uses
            large-scale jitter, mosaic, color jitter and horizontal flips.
        mixup: The probability that a sample is blended with a second random sample.
    """

    framing: ResizeConfig
    strength: AugmentStrength = "light"
    mixup: float = 0.0

    def __post_init__(self) -> None:
        if self.strength not in get_args(AugmentStrength):
            raise make_unknown_choice_error("augmentation", self.strength, get_args(AugmentStrength))

    def useful_size(self, size: Size) -> Size:
        """Return the maximum (height, width) to which this transform can resize an image, capped at `size`.

        Args:
            size: The image's (height, width).
        """
        height, width = functional.get_resized_size(self.framing, size)
        max_scale = {"none": 1, "light": self.framing.scales[1], "strong": LARGE_JITTER_SCALES[1]}[self.strength]
        return functional.scale_size(size, min(1, max(height / size[0], width / size[1]) * max(max_scale, 1)))

    def __call__(self, sample: Sample, rng: SampleRNG) -> Sample:
        sample = self._augment_sample(sample, rng)
        if self.mixup and rng.random() < self.mixup:
            # With alpha near 0.5 both images remain visible, so the instances of both keep their full loss weight.
            return functional.blend_samples(sample, self._augment_sample(rng.draw_sample(), rng), rng.uniform(0.4, 0.6))
        return sample

    def _augment_sample(self, sample: Sample, rng: SampleRNG) -> Sample:
        """Apply every augmentation except mixup to `sample`."""
        if self.strength == "strong":
            if rng.random() < MOSAIC_PROBABILITY:
                sample = self._build_mosaic(sample, rng)
            else:
                sample = self._scale_and_crop(sample, LARGE_JITTER_SCALES, (self._get_square_side(rng),) * 2, rng)
            sample = _jitter_color(sample, rng)
        elif self.framing.mode == "crop":
            scales = self.framing.scales if self.strength == "light" else (1, 1)
            sample = self._scale_and_crop(sample, scales, (self.framing.size,) * 2, rng)
        else:
            size = functional.get_resized_size(self.framing, sample.size, self._get_jittered_side(rng))
            sample = functional.resize(sample, size)
        return functional.horizontal_flip(sample) if self.strength != "none" and rng.random() < 0.5 else sample

    def _get_jittered_side(self, rng: SampleRNG) -> int:
        """Return a random multiple of `framing.size_divisibility` as the side length, constant within a batch."""
        side, divisor = self.framing.size, self.framing.size_divisibility
        if self.strength == "none":
            return side
        min_side, max_side = (functional.round_to_multiple(side * scale, divisor) for scale in self.framing.scales)
        candidate_sides = range(min_side, max_side + 1, divisor)
        return candidate_sides[int(rng.batch_uniform * len(candidate_sides))]

    def _get_square_side(self, rng: SampleRNG) -> int:
        """Return the side length of the square output for `strength="strong"`, from `framing.mode` and its `size`."""
        if self.framing.mode == "fit":
            return functional.round_to_multiple(self.framing.size * 1.15, self.framing.size_divisibility)
        return self._get_jittered_side(rng) if self.framing.mode == "stretch" else self.framing.size

    def _scale_and_crop(self, sample: Sample, scales: tuple[float, float], max_size: Size, rng: SampleRNG) -> Sample:
        """Scale `sample` by a log-uniform factor in `scales` and crop it randomly to at most `max_size`."""
        scale = math.exp(rng.uniform(*np.log(scales)))
        scaled_size = np.array(functional.scale_size(functional.get_resized_size(self.framing, sample.size), scale))
        output_size = np.minimum(scaled_size, max_size)
        height, width = np.maximum(np.round(output_size / scaled_size * sample.size), 1).astype(int).tolist()
        top, left = rng.integers(0, [sample.size[0] - height + 1, sample.size[1] - width + 1]).tolist()
        return functional.resize(functional.crop(sample, top, left, (height, width)), tuple(output_size.tolist()))

    def _build_mosaic(self, sample: Sample, rng: SampleRNG) -> Sample:
        """Tile `sample` and three random samples around a random center point."""
        side = self._get_square_side(rng)
        y, x = (rng.uniform(0.3, 0.7, 2) * side).astype(int).tolist()
        tiles: list[tuple[Sample, int, int]] = []
        for is_top, is_left in ((True, True), (True, False), (False, True), (False, False)):
            max_size = y if is_top else side - y, x if is_left else side - x
            tile = self._scale_and_crop(rng.draw_sample() if tiles else sample, MOSAIC_SCALES, max_size, rng)
            tiles.append((tile, y - tile.size[0] * is_top, x - tile.size[1] * is_left))
        return functional.paste_samples(tiles, (side, side))


def _jitter_color(sample: Sample, rng: SampleRNG) -> Sample:
    """Jitter the hue, saturation, contrast and brightness of `sample` with a single affine transform of RGB."""
    hue, (saturation, contrast), brightness = rng.uniform(-0.15, 0.15), rng.uniform(0.7, 1.3, 2), rng.uniform(-25, 25)
    gray = np.full((3, 3), 1 / 3)
    cross_product = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)  # with the unit gray axis
    matrix = contrast * (gray + saturation * (math.cos(hue) * (np.eye(3) - gray) + math.sin(hue) * cross_product))
    offset = np.full((3, 1), functional.FILL_VALUE * (1 - contrast) + brightness)
    return replace(sample, image=cv2.transform(sample.image, np.hstack([matrix, offset])))
