"""Image thumbnails for the page. Outlines are SVG and names are HTML text, so the browser's fonts render any script."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tercel import masks
from tercel.data.annotations import get_box_corners
from tercel.data.split import Split
from tercel.data.transforms.functional import scale_size
from tercel.drawing import Color
from tercel.errors import TercelError
from tercel.reports.blocks import Block, format_svg_points
from tercel.utils.concurrency import prefetch_map
from tercel.utils.console import log

MAX_WORST_IMAGES, MAX_TAGS = 6, 8
MAX_OVERLAYS = 300
MAX_IMAGE_SIDE, MAX_CROP_SIDE = 640, 320
TAG_WIDTH, TAG_HEIGHT = 30, 9
"""The approximate size of a text tag, as a percentage of a small thumbnail."""


@dataclass(frozen=True)
class Overlay:
    """A box or mask outline, in original image pixels. `style` is a CSS class."""

    style: str
    box: Sequence[float]
    text: str
    mask: masks.Rle | None = None
    shows_text: bool = False
    """Whether `text` is drawn on the image where it overlaps no other text. It is always shown as a tooltip."""


@dataclass(frozen=True)
class Panel:
    title: str = ""
    overlays: Sequence[Overlay] = ()
    layer_url: str | None = None
    """The data URL of a translucent layer over the full image."""


@dataclass
class Card:
    """A thumbnail of a split's image, or of its crop around `crop_box`, rendered once for each of `panels`."""

    image_index: int
    title: str
    text: str
    panels: Sequence[Panel]
    crop_box: Sequence[float] | None = None
    legend: Sequence[tuple[str, Color]] = ()
    name: str = field(default="", init=False)
    size: masks.Size = field(default=(1, 1), init=False)
    window: Sequence[int] = field(default=(0, 0, 1, 1), init=False)
    """The x, y, width and height of the displayed region."""
    image_url: str = field(default="", init=False)

    def format_path(self, overlay: Overlay) -> str:
        """Return the outline of `overlay` as SVG path data."""
        stride = max(max(self.window[2:]) / MAX_IMAGE_SIDE, 1)
        outlines = _find_contours(overlay.mask, int(stride)) if overlay.mask else []
        outlines = outlines or [np.array(get_box_corners(overlay.box))]
        return "".join(f"M{format_svg_points(points[:, 0], points[:, 1], 1)}Z" for points in outlines)

    def layout_tags(self, panel: Panel) -> list[tuple[Overlay, str, float, float]]:
        """Return `panel`'s non-overlapping tags as (overlay, CSS side, offset from that side, top), in percent."""
        tags, positions = [], list[tuple[float, float]]()
        for overlay in (overlay for overlay in panel.overlays[::-1] if overlay.shows_text):
            fractions = (np.reshape(overlay.box, (2, 2)) - self.window[:2]) / self.window[2:]
            left, top, right, _ = (100 * fractions.clip(0, 1)).round(1).ravel().tolist()
            side, offset, start = ("left", left, left) if left < 55 else ("right", 100 - right, right - TAG_WIDTH)
            if all(abs(start - x) > TAG_WIDTH or abs(max(top, TAG_HEIGHT) - y) > TAG_HEIGHT for x, y in positions):
                tags.append((overlay, side, round(offset, 1), top))
                positions.append((start, max(top, TAG_HEIGHT)))
        return tags[:MAX_TAGS]


@dataclass(frozen=True)
class Gallery(Block):
    cards: Sequence[Card]
    legend: Sequence[tuple[str, str]] = ()
    """The CSS class and the description of each overlay style."""


def _find_contours(rle: masks.Rle, stride: int) -> list[NDArray[Any]]:
    pixels = np.ascontiguousarray(masks.decode_rle(rle)[::stride, ::stride])
    contours = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return [(cv2.approxPolyDP(contour, 1, True)[:, 0] + 0.5) * stride for contour in sorted(contours, key=len)[-8:]]


def encode_data_url(rgb: NDArray[Any], image_format: str) -> str:
    encoder_options = [cv2.IMWRITE_JPEG_QUALITY, 78] if image_format == "jpeg" else []
    encoded_image = cv2.imencode(f".{image_format}", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), encoder_options)[1]
    return f"data:image/{image_format};base64,{base64.b64encode(encoded_image.data).decode()}"


def render_thumbnails(cards: Sequence[Card], split: Split) -> None:
    """Set the thumbnail of each of `cards`, decoding each image of `split` once."""

    def render_image(index: int) -> None:
        try:
            pixels = split.load_image(index).image
        except TercelError as error:  # The overlays are rendered without the image.
            log.warning(f"Failed to load an image for the report: {error}")
            pixels = None
        for card in (card for card in cards if card.image_index == index):
            card.name, card.size = split.records[index].name, split.records[index].size or card.size
            card.window = x, y, width, height = get_crop_window(card.crop_box, card.size)
            if pixels is not None:
                scale = min((MAX_CROP_SIDE if card.crop_box else MAX_IMAGE_SIDE) / max(width, height), 1)
                crop, size = pixels[y : y + height, x : x + width], scale_size((height, width), scale)
                card.image_url = encode_data_url(cv2.resize(crop, size[::-1], interpolation=cv2.INTER_AREA), "jpeg")

    list(prefetch_map(render_image, {card.image_index for card in cards}))


def get_crop_window(box: Sequence[float] | None, size: masks.Size) -> tuple[int, int, int, int]:
    """Return the x, y, width and height of a square around `box`, clipped to `size`; the full image if no `box`."""
    if box is None:
        return 0, 0, size[1], size[0]
    top_left, bottom_right = np.reshape(box, (2, 2))
    window_size = np.minimum(max(1.8 * (bottom_right - top_left).max(), 64), size[::-1]).astype(int)
    x, y = np.clip((top_left + bottom_right - window_size) / 2, 0, size[::-1] - window_size).astype(int).tolist()
    return x, y, int(window_size[0]), int(window_size[1])
