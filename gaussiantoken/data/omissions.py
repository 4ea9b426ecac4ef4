"""Record the files that no split uses, with the reasons."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass
class Omission:
    reason: str
    example: str
    count: int = 0
    is_expected: bool = False  # True for files that are never data, such as .DS_Store

    def __str__(self) -> str:
        files = f"1 file, {self.example}" if self.count == 1 else f"{self.count:,} files, such as {self.example}"
        return f"{files}: {self.reason}"


class Omissions:
    """Counts of unused files by reason, and notes on how names and labels were interpreted."""

    def __init__(self) -> None:
        self.by_reason: dict[str, Omission] = {}
        self.notes: list[str] = []

    def add(self, reason: str, example: str, count: int = 1, *, is_expected: bool = False) -> None:
        omission = self.by_reason.setdefault(reason, Omission(reason, example, is_expected=is_expected))
        omission.example = min(omission.example, example)  # independent of the listing order
        omission.count += count

    def add_paths(self, reason: str, paths: Iterable[str]) -> None:
        if path_list := list(paths):
            self.add(reason, min(path_list), len(path_list))

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def format_suffix(self) -> str:
        """Return the omissions as a suffix for an error about missing images."""
        return "".join(f". Skipped {omission}" for omission in self.by_reason.values())


def format_names(names: Iterable[object], limit: int = 5) -> str:
    texts = list(map(str, names))
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")
