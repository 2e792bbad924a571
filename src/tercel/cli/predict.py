"""`tercel predict`."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from tercel.cli.common import DeviceOptions, Flip, Json, Overlap, Scales, SliceSize, get_overrides, print_json
from tercel.config import DEFAULT_OVERLAP, MAX_MEGAPIXELS
from tercel.errors import ConfigError, format_count


def run_command(
    model: Path,
    /,
    *sources: str,
    out: Path | None = None,
    format: Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)] = (),
    threshold: float | None = None,
    multi_label: Annotated[bool | None, Parameter(negative="--single-label")] = None,
    slice_size: SliceSize = None,
    overlap: Overlap = DEFAULT_OVERLAP,
    scales: Scales = (1.0,),
    flip: Flip = False,
    max_megapixels: float = MAX_MEGAPIXELS,
    device_config: DeviceOptions = None,
    json: Json = False,
) -> int:
    """Run a model on images and videos.

    It writes the predictions as drawings, tables or labels.

    Args:
        model: A run directory, a weights file, an exported file, or a preset that has COCO weights.
        sources: Images, videos, directories, patterns such as "day*/**/*.jpg", and .txt files that list paths.
        out: The directory to write to. Default: a new one under predictions/.
        format: Any of drawn, coco, csv, yolo, labelme and masks. Default: drawn and coco; for DeepLab, drawn and masks.
        threshold: The minimum score. Default: the best on validation, else 0.5.
        multi_label: Keep every class predicted for an object; --single-label keeps only the best. Default: the best,
            except for classes that overlap in the training labels.
        max_megapixels: Larger images are rejected.
    """
    if format and not sources:
        message = f"Specify the images before --format, which consumes all arguments that follow it (got {format})."
        raise ConfigError(message, parameter="format", value=format)
    from tercel.api.prediction import predict

    formats = [name for argument in format for name in argument.split(",")]
    options: dict[str, Any] = {"scales": scales, "flip": flip, "slice_size": slice_size, "overlap": overlap}
    options |= {"threshold": threshold, "multi_label": multi_label, "max_megapixels": max_megapixels}
    summary = predict(model, sources, out=out, format=formats, **options, **get_overrides(device_config))
    if json:
        print_json(vars(summary))
    else:
        details = f" with {format_count(summary.objects, 'object')} above a score of {summary.threshold:.3g}"
        parts = [f"Wrote {format_count(summary.images, 'image')}{details if summary.objects else ''} to {summary.path}"]
        if summary.skipped:
            parts.append(f"skipped {format_count(len(summary.skipped), 'other path')} (--json lists each)")
        if summary.unreadable:
            parts.append(f"could not read {format_count(len(summary.unreadable), 'file')}")
        print("; ".join(parts))
    return 1 if summary.unreadable else 0
