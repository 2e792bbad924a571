"""Draw boxes, masks, label maps and text on images."""

import colorsys
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from tercel.masks import Patch
from tercel.utils.console import log

Color = tuple[int, int, int]
VOID_COLOR = 224, 224, 192
"""The color of void pixels, as in Pascal VOC."""

_FONT_DIRECTORIES = (
    *("/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts"),
    *("/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts"),
    *("$WINDIR/Fonts", "$LOCALAPPDATA/Microsoft/Windows/Fonts"),
)
_PREFERRED_FONTS = re.compile(
    r"(dejavusans|notosans\w*-regular|wqy-\w+|droidsansfallback\w*|arial( unicode)?|pingfang|msyh|malgun|segoeui)\.",
    re.I,
)


def get_color(index: int) -> Color:
    """Return a bright color for `index`. Golden-ratio hue steps make consecutive indices distinct."""
    red, green, blue = colorsys.hsv_to_rgb((0.58 + index * 0.618034) % 1, 0.85 - index % 3 * 0.15, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_masks(image: NDArray[np.uint8], patches: Iterable[Patch]) -> NDArray[np.uint8]:
    """Return a copy of `image` with `patches` overlaid, in one color per instance to separate adjacent ones."""
    image = image.copy()
    for index, (pixels, left, top) in enumerate(patches):
        window = image[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        window[pixels] = window[pixels] * 0.55 + np.array(get_color(index)) * 0.45
        contours, _ = cv2.findContours(pixels.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(image, contours, -1, get_color(index), offset=(left, top))
    return image


def draw_label_map(image: NDArray[np.uint8], label_map: NDArray[Any], colors: Sequence[Color]) -> NDArray[Any]:
    return cv2.addWeighted(image, 0.5, np.array(colors, np.uint8)[label_map], 0.5, 0)


def draw_boxes(image: NDArray[np.uint8], boxes: NDArray[Any], labels: NDArray[Any], texts: list[str]) -> Image.Image:
    """Draw xyxy `boxes` in the colors of their `labels`, captioned with `texts`. Earlier boxes are drawn on top."""
    output = Image.fromarray(image)
    draw = ImageDraw.Draw(output)
    line_width = _get_line_width(output.size, boxes)
    for box, label in zip(boxes[::-1].tolist(), labels[::-1].tolist(), strict=True):
        draw.rectangle(box, outline=get_color(label), width=line_width)
    for box, label, text in zip(boxes[::-1].tolist(), labels[::-1].tolist(), texts[::-1], strict=True):
        text_mask = render_text(text, 7 + 3 * line_width)
        x, y = int(max(min(box[0], output.width - text_mask.width), 0)), int(max(box[1] - text_mask.height, 0))
        output.paste(get_color(label), (x, y, x + text_mask.width, y + text_mask.height))
        output.paste("black", (x, y), text_mask)
    return output


def _get_line_width(size: tuple[int, int], boxes: NDArray[Any]) -> int:
    """Return a line width proportional to the image `size`, limited by the median side length of `boxes`."""
    median_side = np.median(np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))) if len(boxes) else 0
    return max(round(min(sum(size) / 700, max(median_side / 20, 2))), 1)


@lru_cache(1024)
def render_text(text: str, size: int) -> Image.Image:
    """Render `text` at font `size` as an alpha mask. Characters without an installed glyph are escaped (\\u732b)."""
    text = text.replace("\n", " ")[:200]
    non_ascii = frozenset(character for character in text if not character.isascii() and character.isprintable())
    path = _find_font(non_ascii) if non_ascii else None
    if non_ascii and not path:
        text = text.encode("ascii", "backslashreplace").decode()
    font = _load_font(path, size)
    _, top, right, bottom = font.getbbox(text)
    _, line_top, _, line_bottom = font.getbbox("Ag")
    top, bottom = min(top, line_top), max(bottom, line_bottom)
    text_mask = Image.new("L", (int(right) + 4, int(bottom - top) + 3))
    ImageDraw.Draw(text_mask).text((2, 2 - top), text, 255, font)
    return text_mask


@lru_cache(32)
def _load_font(path: Path | None, size: int) -> Any:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


@lru_cache(4096)
def _find_font(characters: frozenset[str]) -> Path | None:
    """Return a font with glyphs for all `characters`, or None. Pillow has no font fallback."""
    for path in _list_installed_fonts():
        with suppress(OSError):  # The font is corrupt, or is a bitmap font without this size.
            font = _load_font(path, 16)
            missing_glyph = bytes(font.getmask("\U0010ffff"))
            if all(bytes(font.getmask(character)) != missing_glyph for character in characters):
                return path
    _warn_about_missing_font()
    return None


@cache
def _list_installed_fonts() -> list[Path]:
    """Return system fonts, preferred ones first. macOS's LastResort is excluded: its glyphs are placeholders."""
    directories = (Path(os.path.expandvars(directory)).expanduser() for directory in _FONT_DIRECTORIES)
    paths = [path for root in directories for path in root.rglob("*.[otOT][tT][fcFC]") if path.stem != "LastResort"]
    return sorted(paths, key=lambda path: (not _PREFERRED_FONTS.match(path.name), path.name))


@cache
def _warn_about_missing_font() -> None:
    log.warning("No installed font has all glyphs of a class or file name. Install one (on Debian: fonts-noto-cjk).")


def label_map_to_image(label_map: NDArray[Any], values: Sequence[int], colors: Sequence[Color]) -> Image.Image:
    """Return a mask image with `values[label]` at each pixel, and 255 (or 65535) where `label_map` is negative.

    The image has a palette of `colors`, unless a value requires 16 bits.
    """
    if max(values) > 255 or len(values) > 255:  # With 256 classes, the last would be read as void.
        return Image.fromarray(np.array([*values, 65535], np.uint16)[label_map])
    palette = np.full((256, 3), VOID_COLOR, np.uint8)
    palette[list(values)] = colors
    output = Image.fromarray(np.array([*values, 255], np.uint8)[label_map])
    output.putpalette(palette.tobytes())
    return output
