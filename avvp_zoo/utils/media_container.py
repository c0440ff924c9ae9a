"""Opening and creating media files. Importing this does not import torch."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import av

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.writing import atomic_write

_RAW_STREAM_FORMATS = ("h264", "hevc")


class MediaError(AVVPError):
    """An error in one media file, which does not stop the processing of other files."""


def make_damaged_file_error(path: Path, cause: str) -> MediaError:
    return MediaError(f"{path} is damaged or is not a video: {cause}. Check that it plays, or copy it again.")


@contextmanager
def open_container(path: Path) -> Iterator[Any]:
    try:
        # Neither `path` nor a playlist entry may be opened as a URL.
        with av.open(f"file:{path}", container_options={"protocol_whitelist": "file"}) as container:
            if container.format.name in _RAW_STREAM_FORMATS:
                raise MediaError(f"{path} has no timestamps. Put it in a container such as MP4.")
            yield container
    except av.FFmpegError as error:
        if error.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):  # Not caused by the file.
            raise
        if error.errno in (errno.ENOENT, errno.EACCES, errno.EISDIR):
            raise MediaError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        raise make_damaged_file_error(path, str(error.strerror).lower()) from error


class _OutputFile:
    """Records a file's first error instead of raising it inside PyAV, which would replace or print it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: OSError | None = None

    @contextmanager
    def _record_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error

    def write(self, data: bytes) -> int:
        with self._record_error():
            self._file.write(data)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        with self._record_error():  # Seeking flushes the buffer.
            self._file.seek(offset, whence)
        return self.tell()

    def tell(self) -> int:
        return self._file.tell()


@contextmanager
def create_container(path: Path) -> Iterator[Any]:
    """Write a media file atomically, in the format of its extension. A write error raises `AVVPError`."""
    with atomic_write(path) as file:
        output_file = _OutputFile(file)
        try:
            with av.open(output_file, "w", format=path.suffix[1:]) as container:
                yield container
        finally:
            if output_file.error:
                raise output_file.error


def allows_timestamp_jumps(container: Any) -> bool:
    return bool(container.format.flags & av.format.Flags.ts_discont.value) or container.format.name == "flv"


def get_main_video_stream(container: Any) -> Any:
    """Return the first video stream that is not cover art, or None."""
    cover_art = av.stream.Disposition.attached_pic
    return next((stream for stream in container.streams.video if not stream.disposition & cover_art), None)
