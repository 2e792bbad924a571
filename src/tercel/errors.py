"""The exceptions that users can act on, and helpers that format their messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib.util import find_spec


class TercelError(ValueError):
    """The base class of errors that the user can fix. The message names the file or setting, and the remedy.

    Args:
        message: The text shown to the user.
        parameter: The Python name of the invalid setting or argument, such as `batch_size` or `data`.
        value: The value of `parameter`; for an invalid file, the file's path.
    """

    def __init__(self, message: str = "", *, parameter: str | None = None, value: object = None) -> None:
        super().__init__(message)
        self.parameter, self.value = parameter, value


class ConfigError(TercelError):
    """A setting or argument is invalid, or conflicts with another."""


class DataError(TercelError):
    """An image, a video, an annotation or a dataset is missing, invalid or ambiguous."""


class CheckpointError(TercelError):
    """A weights file, an exported model or a run directory is missing, corrupt, locked or incompatible."""


class OutputError(TercelError):
    """An output path cannot be written, or holds files that must not be replaced."""


class ResourceError(TercelError):
    """The environment lacks a resource: memory, a device, a network connection, a rank or an optional package."""


class NumericalError(TercelError):
    """Training diverged, or an exported model's results differ from its source's."""


def make_unknown_choice_error(
    parameter: str, value: str, choices: Iterable[str], remedy: str | None = None
) -> ConfigError:
    """Return the error for a `value` that is not in `choices`, with the closest match as a suggestion."""
    choices = list(choices)
    matches = get_close_matches(value, choices, n=1)
    suggestion = f" Did you mean '{matches[0]}'?" if matches else ""
    remedy = remedy or f"Choose from: {format_list(choices, 20)}."
    return ConfigError(f"Unknown {parameter} '{value}'.{suggestion} {remedy}", parameter=parameter, value=value)


def format_list(items: Sequence[object], max_items: int = 5, separator: str = ", ") -> str:
    """Join the first `max_items` items, followed by the number of omitted items."""
    text = separator.join(str(item) for item in items[:max_items])
    return text if len(items) <= max_items else f"{text}{separator}and {len(items) - max_items:,} more"


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return `count` with its noun, as in "1 image" or "2 images"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise `ResourceError` with the install command unless all `modules` of an optional dependency are installed."""
    if missing_modules := [module for module in modules if not find_spec(module)]:
        raise ResourceError(
            f"{purpose} needs the '{extra}' extra. Run: pip install {' '.join(missing_modules)} "
            f'(or, in a clone of Tercel: pip install ".[{extra}]")',
            parameter="extra",
            value=extra,
        )
