"""The notes, repairs and warnings that are recorded while a dataset is read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from tercel.errors import format_list

Severity = Literal["error", "warning", "repair"]
PARSE_ERRORS = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError)
"""The exceptions raised by traversing a parsed annotation file that violates its format's schema."""


@dataclass
class Problem:
    severity: Severity
    """An error prevents training, a repair was applied in memory, and a warning requires the user's review."""
    message: str
    places: list[str] = field(default_factory=list)
    """The location of each occurrence: a file path, with a line number if applicable. The name is a JSON key."""

    def __str__(self) -> str:
        if not self.places:
            return self.message
        return f"{self.message} ({len(self.places):,}): {format_list(list(dict.fromkeys(self.places)), 3)}"


class Diagnostics:
    """The notes, repairs and warnings of one dataset. Those with the same message are merged."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        """Informational messages, such as the settings that were inferred."""
        self.unused_files: dict[str, list[str]] = {}
        """Every file under the dataset's directory that is not used, by reason."""
        self._problems: dict[str, Problem] = {}

    def __iter__(self) -> Iterator[Problem]:
        return iter(self._problems.values())

    def add_repair(self, message: str, locations: Iterable[str]) -> None:
        self._add_problem("repair", message, list(locations))

    def add_warning(self, message: str, locations: Iterable[str]) -> None:
        self._add_problem("warning", message, list(locations))

    def _add_problem(self, severity: Severity, message: str, locations: list[str]) -> None:
        if locations:
            self._problems.setdefault(message, Problem(severity, message)).places += locations
