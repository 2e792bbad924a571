"""The inputs of prediction: images, pages and video frames, each with a unique name for its results."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tercel.config import MAX_MEGAPIXELS
from tercel.data.files.paths import count_common_prefix, get_stem, make_unique_stems
from tercel.data.imaging.image_file import report_decode_errors
from tercel.data.imaging.image_io import count_pages, read_pages
from tercel.inference.source_files import SourceFinder, make_source_error
from tercel.inference.video import FrameInfo, estimate_frame_count, is_video, read_frames
from tercel.utils.console import log

COMPRESSION_RATIO = 15
"""The typical size of a decoded image divided by its file size."""


@dataclass(frozen=True, eq=False, slots=True)
class MediaSource:
    """An image or video file, one of its pages or frames, or an image in memory."""

    path: Path | None
    image: Any = None
    """The decoded image, or None if it has not been read from `path`."""
    name: str = ""
    """The file path, relative to the common directory of all sources."""
    stem: str = ""
    """The name without its suffix, unique among the sources."""
    id: int | str = ""
    """The `image_id` in COCO results: the file's stem, as an integer if it is numeric."""
    page_count: int = 1
    """The number of TIFF pages or animation frames in an image file."""
    frame: int | None = None
    """The index of a video frame or a page."""
    frame_info: FrameInfo | None = None
    """The timing of a video frame, or None for other sources."""

    @classmethod
    def from_path(cls, path: Path) -> "MediaSource":
        return cls(path, page_count=1 if is_video(path.name) else count_pages(path))

    @property
    def is_video(self) -> bool:
        return self.path is not None and is_video(self.path.name)

    @property
    def has_frames(self) -> bool:
        """Whether the file is a video or has several pages."""
        return self.is_video or self.page_count > 1

    @property
    def key(self) -> str:
        """The path stem of this source's result files: `name`, followed by the frame index for a frame."""
        return self.stem if self.frame is None else f"{self.name}/{self.frame:06}"

    @property
    def nbytes(self) -> int:
        """The estimated size of the decoded image, in bytes."""
        if isinstance(self.image, Image.Image):
            return 3 * self.image.width * self.image.height
        if self.image is None and self.path and os.path.isfile(self.path):  # noqa: PTH113
            return COMPRESSION_RATIO * self.path.stat().st_size
        return getattr(self.image, "nbytes", 0)

    def estimate_image_count(self) -> int:
        return estimate_frame_count(self.path) if self.path and self.is_video else self.page_count

    def iterate_images(self, max_megapixels: float = MAX_MEGAPIXELS) -> Iterator["MediaSource"]:
        """Yield a source for each frame or page, or else this source."""
        if self.path and self.is_video:
            for index, (pixels, frame_info) in enumerate(read_frames(self.path)):
                yield replace(self, image=pixels, frame=index, frame_info=frame_info)
        elif self.path and self.page_count > 1:
            for index, page in enumerate(read_pages(self.path, max_megapixels)):
                yield replace(self, image=page, frame=index)
        else:
            yield self


def is_single_source(inputs: Any) -> bool:
    """Return whether `inputs` is one path or one image, and not a collection of them."""
    if hasattr(inputs, "shape"):
        return len(inputs.shape) != 4
    return isinstance(inputs, str | bytes | os.PathLike) or not isinstance(inputs, Iterable)


def copy_image(image: Any) -> Any:
    """Return a copy of an array, a tensor or a PIL image, whose buffer the caller may then reuse."""
    if isinstance(image, Image.Image):
        with report_decode_errors(getattr(image, "filename", "") or "a PIL image"):
            return image.copy()
    return image.detach().to("cpu", copy=True) if hasattr(image, "detach") else np.asarray(image).copy()


def iterate_sources(inputs: Any) -> Iterator[MediaSource]:
    """Yield the sources of `inputs` lazily. Each image is copied before the next one is requested."""
    for item in [inputs] if is_single_source(inputs) else inputs:
        if isinstance(item, str | os.PathLike):
            paths = (finder := SourceFinder()).find_files(item)
            finder.log_skipped()
            for message in finder.unreadable:
                log.warning(message)
            yield from (MediaSource.from_path(path) for path, _ in paths)
        else:
            yield MediaSource(None, copy_image(item))


def find_sources(inputs: Any, finder: SourceFinder) -> list[MediaSource]:
    """Return the named sources of `inputs`, without duplicates. `finder` records the files that are skipped."""
    may_reuse_buffer = not (is_single_source(inputs) or isinstance(inputs, list | tuple) or hasattr(inputs, "shape"))
    items: dict[Path | MediaSource, Path | None] = {}
    for item in [inputs] if is_single_source(inputs) else inputs:
        if isinstance(item, str | os.PathLike):
            for path, base_directory in finder.find_files(item):
                items[path] = min(base_directory, items.get(path) or base_directory)
        else:
            items[MediaSource(None, copy_image(item) if may_reuse_buffer else item)] = None
    paths = finder.select_inputs([item for item in items if isinstance(item, Path)])
    selected_items = [item for item in items if isinstance(item, MediaSource) or item in paths]
    if not selected_items:
        message = "`sources` is empty. Specify at least one image, video or directory to predict on."
        raise make_source_error(inputs, next(iter(finder.unreadable), message))
    base_directory_parts = {directory.parts for item in selected_items if (directory := items[item])}
    sources = [MediaSource.from_path(item) if isinstance(item, Path) else item for item in selected_items]
    return _assign_names(sources, max(count_common_prefix(*base_directory_parts), 1))


def _assign_names(sources: list[MediaSource], common_part_count: int) -> list[MediaSource]:
    relative_paths = ["/".join(item.path.parts[common_part_count:]) if item.path else None for item in sources]
    names = [f"{index}.png" if path is None else path for index, path in enumerate(relative_paths)]
    names = [name.encode(errors="backslashreplace").decode() for name in names]
    stems = make_unique_stems(names)
    ids = [int(key) if key.isdecimal() and len(key) < 19 else key for key in map(get_stem, names)]
    rows = zip(sources, names, stems, ids if len(set(ids)) == len(ids) else stems, strict=True)
    return [replace(source, name=name, stem=unique_stem, id=image_id) for source, name, unique_stem, image_id in rows]
