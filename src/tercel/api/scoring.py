"""`tercel.score`. It needs no model, and never imports torch."""

from pathlib import Path
from typing import Any

from tercel.config import DataConfig, build_config
from tercel.data.dataset import Dataset
from tercel.data.discovery.format_detection import select_source
from tercel.data.files.directory import DatasetDirectory
from tercel.data.readers.json_detection import find_json_files
from tercel.errors import DataError
from tercel.evaluation.coco import DEFAULT_MAX_DETECTIONS, get_max_detections
from tercel.evaluation.evaluator import Scores, score_results
from tercel.evaluation.results_file import read_results
from tercel.tasks import BOXES
from tercel.utils.console import configure_logging, log
from tercel.utils.file_io import StrPath


def score(
    predictions: StrPath, truth: StrPath, *, split: str | None = None, infer_ids: bool = True, **settings: Any
) -> Scores:
    """Score a COCO results file against a dataset directory, or against a COCO file alone.

    A directory's labels are checked and repaired as for training. A single COCO file needs no images, and is parsed
    without repairs, as in pycocotools.

    Args:
        predictions: A JSON list of detections in COCO's results format.
        truth: A COCO annotation file, or a dataset directory.
        split: train, val or test. Default: the split that matches `predictions`.
        infer_ids: Detect from the boxes whether images or classes are numbered differently from `truth`. If False,
            ids are used unchanged, and the default split is val, else test, else train.
        **settings: The fields of `DataConfig`.
    """
    configure_logging()
    results_path = Path(predictions).expanduser()
    if not results_path.is_file():
        message = f"There is no results file {results_path}. Specify a COCO results file, as `tercel predict` writes."
        raise DataError(message, parameter="predictions", value=results_path)
    dataset = _open_ground_truth(Path(truth).expanduser(), build_config(DataConfig, settings))
    if BOXES not in dataset.output_types:
        message = f"{truth} has class masks, but results files contain objects. Use `tercel eval MODEL {truth}`."
        raise DataError(message, parameter="truth", value=truth)
    split_name, results = read_results(results_path, dataset, split, infer_ids)
    dataset.require([split_name])
    if (max_detections := get_max_detections(dataset[split_name])) > DEFAULT_MAX_DETECTIONS:
        log.info(
            f"An image has over {DEFAULT_MAX_DETECTIONS} objects, so the per-image detection limit is {max_detections}."
        )
    return score_results(dataset[split_name], results)


def _open_ground_truth(path: Path, config: DataConfig) -> Dataset:
    if path.is_file() and find_json_files(single_file := DatasetDirectory(path.parent, [path.name], path.name), "coco"):
        return Dataset.from_source(single_file, select_source(single_file, config), config, with_images=False)
    directory = DatasetDirectory.open(path, config.labels)
    source = select_source(directory, config)
    with_images = bool(directory.images) or source.format == "labelme"
    return Dataset.from_source(directory, source, config, with_images)
