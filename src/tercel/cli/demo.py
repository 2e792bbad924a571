"""`tercel demo`."""

from pathlib import Path

from tercel.cli.common import DeviceOptions, Json, get_overrides, print_run


def run_command(*, out: Path | None = None, device_config: DeviceOptions = None, json: Json = False) -> None:
    """Generate a small dataset, train on it, score and predict.

    It needs no network and no GPU.

    Args:
        out: The directory for the data, the run and the predictions. Default: a new one under runs/.
    """
    from tercel.api.demo import demo

    run = demo(out, **get_overrides(device_config))
    print_run(run.path, run.scores, json)
