"""`tercel report`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from tercel.cli.common import DataOptions, DeviceOptions, Json, SplitName, get_overrides, print_json, print_table


def run_command(
    run: Path,
    /,
    *others: Path,
    data: Path | None = None,
    split: SplitName = None,
    out: Path | None = None,
    device_config: DeviceOptions = None,
    data_config: DataOptions = None,
    json: Json = False,
) -> None:
    """Write a run's report, or compare runs.

    With --split train, it searches for errors in the training labels.

    Args:
        run: A run directory.
        others: More run directories, to compare with the first.
        data: The data to score on. Default: the first run's.
        out: The directory to write to. Default: the run's; for a comparison, a new one under comparisons/.
    """
    from tercel.api.reporting import report

    result: Any = report(run, *others, data=data, split=split, out=out, **get_overrides(device_config, data_config))
    if json:
        print_json(asdict(result))
        return
    if others:
        rows = [
            [row.run, row.baseline, row.score, f"{row.value:+.3f}", row.range, row.verdict]
            for row in result.differences
        ]
        print_table(["run", "against", "score", "difference", "95% interval", ""], rows, text_columns=3)
    else:
        for number, finding in enumerate(result.findings, 1):
            print(f"{number}. {finding}")
    print(f"The {'comparison' if others else 'report'} is {result.path}")
