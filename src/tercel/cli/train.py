"""`tercel train`."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, ArgumentCollection

from tercel.cli.common import DataOptions, DeviceOptions, Json, make_option_group, print_run
from tercel.config import LearningConfig, LoopConfig, OptimizerConfig, TrainConfig

_explicit_options: set[str] = set()


def _record_explicit_options(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Record the flags on the command line, which override --config even if they equal the default."""
    _explicit_options.clear()
    _explicit_options.update(argument.keys[0] for argument in arguments if argument.tokens and argument.keys)


run_command = App(config=_record_explicit_options, usage="Usage: tercel train [OPTIONS] DATA")


@run_command.default
def train(
    data: Path | None = None,
    /,
    *,
    out: Path | None = None,
    config: Path | None = None,
    resume: Path | None = None,
    learning: Annotated[LearningConfig | None, make_option_group("What to train", 1)] = None,
    optimizer: Annotated[OptimizerConfig | None, make_option_group("Optimizer", 2, consume_multiple=True)] = None,
    loop: Annotated[LoopConfig | None, make_option_group("Speed and logs", 3, consume_multiple=True)] = None,
    device_config: DeviceOptions = None,
    data_config: DataOptions = None,
    json: Json = False,
) -> None:
    """Train a model.

    Only DATA is required. Other settings are derived from the labels and the device.

    Args:
        data: A directory of images and labels, or an annotation file. --resume and --config can supply it.
        out: The run directory. Default: a new one under runs/.
        config: A YAML file of settings, named as these flags are. Flags override it.
        resume: A run directory to continue from its last checkpoint. Specify DATA too if it has moved.
    """
    configs = filter(None, (learning, optimizer, loop, device_config, data_config))
    settings = {name: value for group in configs for name, value in vars(group).items() if name in _explicit_options}
    TrainConfig(**settings)  # Validate before the slow import of torch.
    from tercel.api.training import train

    run = train(data, out=out, config=config, resume=resume, **settings)
    print_run(run.path, run.scores, json)
