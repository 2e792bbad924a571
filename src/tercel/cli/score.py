"""`tercel score`."""

from pathlib import Path

from tercel.cli.common import DataOptions, Json, get_overrides, print_scores


def run_command(
    predictions: Path,
    truth: Path,
    /,
    *,
    split: str | None = None,
    infer_ids: bool = True,
    data_config: DataOptions = None,
    json: Json = False,
) -> None:
    """Score a COCO results file, without a model.

    Args:
        predictions: A JSON list of detections in COCO's results format.
        truth: A COCO annotation file, or a dataset directory.
        split: train, val or test. Default: the split that the results fit.
        infer_ids: Detect from the boxes whether images or classes are numbered differently from TRUTH.
    """
    from tercel.api.scoring import score

    print_scores(score(predictions, truth, split=split, infer_ids=infer_ids, **get_overrides(data_config)), json)
