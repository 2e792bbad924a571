"""The format version that weights files, exported files and run directories share."""

from pathlib import Path

from tercel.errors import CheckpointError

FORMAT_VERSION = 2


def check_format_version(path: Path, version: str) -> None:
    """Raise unless `version`, as recorded in `path`, is an integer no greater than `FORMAT_VERSION`."""
    if not version.isdecimal():
        message = f"{path} has format version {version!r}; expected an integer. Pass a run or its best.safetensors."
    elif int(version) > FORMAT_VERSION:
        message = f"{path} has format version {version}; this Tercel reads {FORMAT_VERSION}. Upgrade Tercel."
    else:
        return
    raise CheckpointError(message, parameter="model", value=path)
