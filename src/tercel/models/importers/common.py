"""The result type of importers, their state dict helpers, and the error for an invalid weights file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tercel.errors import CheckpointError

StateDict = dict[str, Tensor]
ClassNames = dict[int, str]
"""Class names by category id."""


@dataclass(frozen=True, kw_only=True)
class ImportedWeights:
    """A converted state dict, with the preset, config overrides and classes that describe its model."""

    preset_name: str
    """The closest preset."""
    config_overrides: Mapping[str, Any]
    """The differences between the file's architecture and that preset's."""
    state: StateDict
    category_ids: Sequence[int]
    """The source toolkit's id of each class."""
    default_classes: ClassNames
    """The classes of the source's published weights. A file with the same category ids is assumed to have them."""


def make_weights_error(path: Path, problem: str) -> CheckpointError:
    """Return the error for the invalid file at `path`. The message is `path` followed by `problem`."""
    return CheckpointError(f"{path} {problem}", parameter="weights", value=path)


def rename_keys(state: StateDict, rules: Mapping[str, Any]) -> StateDict:
    """Apply each regular expression substitution of `rules` to every key, in order."""
    keys = list(state)
    for pattern, replacement in rules.items():
        keys = [re.sub(pattern, replacement, key) for key in keys]
    return dict(zip(keys, state.values(), strict=True))


def count_keys(state: StateDict, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, key)) for key in state)
