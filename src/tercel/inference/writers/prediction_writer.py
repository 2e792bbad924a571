"""Writing predictions to a directory, in threads, as they are produced."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tercel.data.files.manifest import ManifestWriter, Role, create_output_directory
from tercel.data.files.paths import casefold_name, is_image
from tercel.data.transforms.functional import scale_size
from tercel.errors import OutputError
from tercel.inference.sources import MediaSource
from tercel.inference.video_writer import VideoWriter, convert_to_yuv420p
from tercel.inference.writers import tables
from tercel.inference.writers.output_types import OUTPUT_WRITERS, get_output_writers, resolve_formats
from tercel.models.spec import ModelSpec
from tercel.structures import Prediction
from tercel.utils.concurrency import prefetch_map
from tercel.utils.console import ProgressCallback
from tercel.utils.file_io import StrPath, create_directory, make_output_error, read_bytes

_RESERVED_DIRECTORIES = {"drawn", *(name for writer in OUTPUT_WRITERS.values() for name in writer.label_layouts)}
_MAX_JPEG_SIDE = 65500


class _EncodedResult(NamedTuple):
    """The results of one image that must be written in order."""

    source: MediaSource
    object_count: int
    rows: dict[str, bytes]
    video_frame: NDArray[Any] | None

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.rows.values())) + (0 if self.video_frame is None else self.video_frame.nbytes)


class PredictionWriter:
    """Validates the planned files, creates the output directory, and records each written file in a manifest."""

    def __init__(
        self, spec: ModelSpec, formats: str | Sequence[str], sources: list[MediaSource], out: StrPath | None
    ) -> None:
        self.spec, self.formats = spec, resolve_formats(spec, [formats] if isinstance(formats, str) else formats)
        factories = dict(item for writer in get_output_writers(spec) for item in writer.label_layouts.items())
        self.layouts = {name: factory(spec) for name, factory in factories.items() if name in self.formats}
        self.table_formats = [name for name in tables.FILE_NAMES if name in self.formats]
        self.writes_drafts = bool(formats) and bool(self.layouts)
        """Whether a label format was requested explicitly, so it is written as a dataset with copies of the images."""
        self._source_names = [source.name for source in sources]
        layouts = self.layouts.items()
        self._class_files = {f"{name}/{layout.class_file}": layout.class_text.encode() for name, layout in layouts}
        label_files = [name for source in sources for name in self._list_label_files(source)]
        planned_files = [*label_files, *(tables.FILE_NAMES[name] for name in self.table_formats)]
        if "drawn" in self.formats:
            for source in sources:
                planned_files += (_get_drawing_path(source, index) for index in range(source.page_count))
        if out is not None:
            self._check_overwrites(Path(out).expanduser(), sources, planned_files, label_files)
        # Drafts are never replaced, but an identical class list may be shared with existing drafts.
        planned_files += () if self.writes_drafts else self._class_files
        self.directory = create_output_directory(out, "predictions", spec.name, planned_files)
        self._create_directory = cache(create_directory)
        self._manifest = ManifestWriter()

    @property
    def needs_pixels(self) -> bool:
        return self.writes_drafts or "drawn" in self.formats

    def _list_label_files(self, source: MediaSource) -> Iterator[str]:
        """Yield the label files and image copies of `source`, or their directories if it has several frames."""
        for format_name, layout in self.layouts.items():
            copy_patterns = [layout.image_pattern + _get_copy_suffix(source)] if self.writes_drafts else []
            for pattern in (*layout.label_patterns, *copy_patterns):
                name = pattern.partition("{}")[0] + source.name if source.has_frames else pattern.format(source.stem)
                yield f"{format_name}/{name}"

    def _check_overwrites(
        self, directory: Path, sources: list[MediaSource], planned_files: list[str], label_files: list[str]
    ) -> None:
        """Raise `OutputError` if an input file, or a draft label file that may be edited, would be overwritten."""
        input_ids = {_get_file_id(source.path) for source in sources if source.path} - {None}
        if name := next((name for name in planned_files if _get_file_id(directory / name) in input_ids), None):
            raise _make_overwrite_error(directory / name, " by a result, but it is an input file")
        if not self.writes_drafts and not (directory / "masks/images").exists():
            return
        # A different class list would change the meaning of the existing labels.
        changed_files = [name for name, text in self._class_files.items() if not _has_content(directory / name, text)]
        if name := next((name for name in label_files + changed_files if (directory / name).exists()), None):
            raise _make_overwrite_error(directory / name, ", discarding any manual label corrections")

    def write(
        self, predictions: Iterable[tuple[MediaSource, Prediction]], advance_progress: ProgressCallback
    ) -> tuple[int, int]:
        """Write `predictions` without retaining them, and return the image count and the object count."""
        for name, content in self._class_files.items():
            self._write_file(name, content, "classes" if self.writes_drafts else "output")
        image_count = object_count = 0
        with ExitStack() as stack:
            appenders = {name: stack.enter_context(self._open_table(name)) for name in self.table_formats}
            video_writer = stack.enter_context(VideoWriter(self._manifest))

            def append_result(item: _EncodedResult) -> int:
                source = item.source
                for format_name, rows in item.rows.items():
                    appenders[format_name](rows)
                if item.video_frame is not None and source.path and source.frame_info:
                    path = self._prepare_path(_get_drawing_path(source))
                    video_writer.write(path, source.path, item.video_frame, source.frame_info)
                return item.object_count

            results = prefetch_map(self._encode_result, predictions, lambda item: 3 * item[1].size[0] * item[1].size[1])
            stack.callback(results.close)
            written_counts = prefetch_map(append_result, results, lambda item: item.nbytes, workers=1)
            for result_object_count in stack.enter_context(closing(written_counts)):
                image_count, object_count = image_count + 1, object_count + result_object_count
                advance_progress()
        return image_count, object_count

    @contextmanager
    def _open_table(self, format_name: str) -> Iterator[tables.RowAppender]:
        path = self.directory / tables.FILE_NAMES[format_name]
        with tables.open_table(format_name, path, self.spec, self._source_names) as append_rows:
            yield append_rows
        self._manifest.record_file(path)

    def _encode_result(self, item: tuple[MediaSource, Prediction]) -> _EncodedResult:
        """Write the per-image files of `item`, and return its table rows and video frame for in-order writing."""
        source, prediction = item
        image_copy = _encode_image_copy(source, prediction) if self.writes_drafts else None
        for format_name, layout in self.layouts.items():
            image_name = layout.image_pattern.format(source.key) + _get_copy_suffix(source)
            contents = layout.encode_labels(prediction, self.spec, image_name.rpartition("/")[2])
            for pattern, content in zip(layout.label_patterns, contents, strict=True):
                role: Role = "draft" if self.writes_drafts else "output"
                self._write_file(f"{format_name}/{pattern.format(source.key)}", content, role)
            if image_copy:  # after its labels, so that an interruption leaves no image that would be background
                self._write_file(f"{format_name}/{image_name}", image_copy, "copy")
        video_frame = None
        if "drawn" in self.formats:
            drawing = np.asarray(prediction.draw())
            if source.is_video:
                video_frame = convert_to_yuv420p(drawing)
            else:
                self._write_file(_get_drawing_path(source, source.frame or 0), _encode_jpeg(drawing, 90), "output")
        rows = {name: tables.encode_rows(name, source, prediction, self.spec) for name in self.table_formats}
        return _EncodedResult(source, len(prediction), rows, video_frame)

    def _prepare_path(self, relative_path: str) -> Path:
        self._create_directory((path := self.directory / relative_path).parent)
        return path

    def _write_file(self, relative_path: str, content: bytes, role: Role) -> None:
        self._manifest.write_file(self._prepare_path(relative_path), content, role)


def _make_overwrite_error(path: Path, detail: str) -> OutputError:
    return make_output_error(f"{path} would be replaced{detail}. Choose another --out.", path)


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and read_bytes(path) == content


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode numbers of `path`, or None if it is not accessible."""
    with suppress(OSError):
        stat_result = path.stat()
        return stat_result.st_dev, stat_result.st_ino
    return None


def _get_drawing_path(source: MediaSource, page_index: int = 0) -> str:
    """Return a relative path that keeps the subdirectories of `source`, but is outside the label directories."""
    is_reserved = "/" in source.stem and casefold_name(source.stem.partition("/")[0]) in _RESERVED_DIRECTORIES
    prefix = "drawn/" if is_reserved else ""
    if source.page_count > 1:
        return f"{prefix}{source.name}.pages/{page_index:06}.jpg"
    return f"{prefix}{source.stem}.{'mp4' if source.is_video else 'jpg'}"


def _get_original_file(source: MediaSource) -> Path | None:
    """Return the file of `source` if it is one image, and can thus be copied unchanged."""
    return source.path if source.path and is_image(source.path.name) and not source.has_frames else None


def _get_copy_suffix(source: MediaSource) -> str:
    return path.suffix if (path := _get_original_file(source)) else ".jpg" if source.is_video else ".png"


def _encode_image_copy(source: MediaSource, prediction: Prediction) -> bytes:
    if path := _get_original_file(source):
        return read_bytes(path)
    rgb = np.asarray(prediction.image)
    if source.is_video:
        return _encode_jpeg(rgb, 95)
    return cv2.imencode(".png", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1].tobytes()


def _encode_jpeg(rgb: NDArray[Any], quality: int) -> bytes:
    """Encode `rgb` as a JPEG of `quality`, downscaled if a side exceeds the format's size limit."""
    if max(rgb.shape) > _MAX_JPEG_SIDE:
        rgb = cv2.resize(rgb, scale_size(rgb.shape[1::-1], _MAX_JPEG_SIDE / max(rgb.shape)))
    return cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
