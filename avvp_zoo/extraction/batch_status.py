"""The status of each media file in a command's batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.utils.console import logger
from avvp_zoo.utils.media_container import MediaError


@dataclass
class BatchStatus:
    done: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)

    @contextmanager
    def record_media_error(self, path: Path) -> Iterator[None]:
        """Log a `MediaError` raised in the block and record `path` as failed, instead of propagating it."""
        try:
            yield
        except MediaError as error:
            self.failed[path] = str(error)
            logger.error(str(error))

    def raise_if_any_failed(self) -> None:
        if self.failed:
            names = format_truncated_list([path.name for path in self.failed])
            raise AVVPError(f"{len(self.failed):,} file(s) failed, for the reasons above: {names}.")
