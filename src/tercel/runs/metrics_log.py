"""A run's metrics.jsonl: one JSON object per logging interval and per validation."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tercel.utils.file_io import read_bytes

Record = dict[str, Any]


@dataclass(frozen=True)
class MetricsLog:
    path: Path

    @property
    def byte_count(self) -> int:
        return self.path.stat().st_size if self.path.is_file() else 0

    def append_record(self, record: Record) -> None:
        with self.path.open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")

    def read_records(self) -> list[Record]:
        records = []
        for line in read_bytes(self.path).splitlines() if self.path.is_file() else ():
            with suppress(msgspec.DecodeError):  # The last line of an active run may be incomplete.
                records.append(msgspec.json.decode(line, type=dict))
        return records

    def truncate(self, byte_count: int) -> None:
        """Drop the records written after the checkpoint at which the log had `byte_count` bytes."""
        with self.path.open("ab") as file:
            file.truncate(min(file.tell(), byte_count))


def is_validation(record: Record) -> bool:
    return "lr" not in record
