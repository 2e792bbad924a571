"""Shared writer code: portable file names, image copies, and counts of the information that a format loses."""

import io
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
from PIL import Image

from tercel.data.annotations import NO_CLASS, ImageRecord, InstanceAnnotations
from tercel.data.dataset import Dataset
from tercel.data.files.paths import is_image, make_unique_stems
from tercel.data.imaging.image_file import ImageFile
from tercel.data.imaging.image_io import IMAGE_SUFFIXES, decode_image
from tercel.data.split import Split
from tercel.errors import DataError
from tercel.masks import Size


@dataclass(frozen=True)
class ImageItem:
    """One image of the output dataset."""

    split: str
    stem: str
    """Unique within the dataset, and without a directory part."""
    suffix: str
    size: Size
    annotations: InstanceAnnotations
    record: ImageRecord
    index: int
    """The index of the image in its split."""

    @property
    def name(self) -> str:
        return self.stem + self.suffix


class DatasetWriter:
    """Writes the files of `dataset` under `directory`, without overwriting any."""

    def __init__(self, dataset: Dataset, directory: Path) -> None:
        self.dataset, self.directory = dataset, directory
        self.loss_counts: Counter[str] = Counter()
        """The number of occurrences of each type of information loss, by description."""

    def copy_images(self, image_directory: str, suffixes: Collection[str] = IMAGE_SUFFIXES) -> Iterator[ImageItem]:
        """Copy each image into `image_directory`, in which {split} is replaced by the split name, and yield it.

        An image whose suffix is not in `suffixes` gets the suffix of its format, or is converted to PNG.
        """
        samples = [(name, split, index) for name, split in self.dataset.items() for index in range(len(split))]
        paths = [PurePosixPath(split.records[index].name) for _, split, index in samples]
        stems = make_unique_stems([f"{_make_portable_stem(path.stem)}.png" for path in paths])
        for (name, split, index), path, stem in zip(samples, paths, stems, strict=True):
            content, suffix = _read_image_bytes(split, index), path.suffix
            if suffix.lower() not in suffixes:
                content, suffix = _convert_image(content, path.name, suffixes)
            record = split.records[index]
            item = ImageItem(name, stem, suffix, record.size or (0, 0), split.get_annotations(index), record, index)
            self.write_file(f"{image_directory.format(split=name)}/{item.name}", content)
            yield item

    def write_file(self, relative_path: str, content: bytes | str | Image.Image) -> None:
        path = self.directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            if isinstance(content, Image.Image):
                content.save(file, "PNG")
            else:
                file.write(content.encode() if isinstance(content, str) else content)

    def write_class_list(self, relative_path: str, classes: list[str]) -> None:
        if invalid_names := [label for label in classes if re.search(r"[\x00-\x1f\x85\u2028\u2029]", label)]:
            message = f"Class name {invalid_names[0]!r} contains a control character. Rename it, or use --to coco."
            raise DataError(message, parameter="classes", value=invalid_names[0])
        self.write_file(relative_path, "".join(f"{label}\n" for label in classes))

    def record_change(self, description: str, count: int) -> None:
        if count:
            self.loss_counts[description] += int(count)

    def drop_classless_regions(self, annotations: InstanceAnnotations) -> InstanceAnnotations:
        self.record_change("Ignore regions without a class were omitted", (annotations.labels == NO_CLASS).sum())
        return annotations[annotations.labels != NO_CLASS]

    def record_difficult_flag_loss(self, annotations: InstanceAnnotations) -> None:
        self.record_change("The `difficult` flags of objects were omitted", annotations.difficult.sum())


def _make_portable_stem(stem: str) -> str:
    """Replace the characters of `stem` that are invalid on Windows or in a split list with one name per line."""
    stem = re.sub(r'[\x00-\x1f\x85\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff\\:*?"<>|]', "_", stem)
    stem = re.sub(r"^[\s.#']|[\s']$", "_", stem)
    if is_image(stem):  # in a split list, the stem a.jpg would resolve to the image with stem a
        stem = "_".join(stem.rsplit(".", 1))
    return re.sub(r"\.(?=\w{3,4}[\s,;])", "_", stem)  # a separator after a suffix starts a second path


def _convert_image(content: bytes, file_name: str, suffixes: Collection[str]) -> tuple[bytes, str]:
    """Return `content` and its format's suffix if that is in `suffixes`, else `content` as PNG and ".png"."""
    image_format = str(ImageFile(content, file_name, math.inf).format).lower()
    suffix = ".jpg" if image_format in ("jpeg", "mpo") else f".{image_format}"
    if suffix in suffixes:
        return content, suffix
    # OpenCV keeps the 16 bits of PGM and PPM; the other formats have 8.
    if image_format == "ppm":
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    else:
        pixels = decode_image(content, file_name, max_megapixels=math.inf)[..., ::-1]
    return cv2.imencode(".png", pixels)[1].tobytes(), ".png"


def _read_image_bytes(split: Split, index: int) -> bytes:
    if not split.is_from_python:
        return split.read_image_bytes(index)
    buffer = io.BytesIO()
    Image.fromarray(split.load_image(index).image).save(buffer, "PNG")
    return buffer.getvalue()
