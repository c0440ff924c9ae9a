"""Installing downloaded features into a data root: from zip and tar archives, or as HDF5 files."""

import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from gzip import BadGzipFile
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from avvp_zoo.data.downloads.catalogue import Archive
from avvp_zoo.data.downloads.space import compute_disk_usage, require_space
from avvp_zoo.data.downloads.transfer import WEB_PAGE_ERROR, is_web_page
from avvp_zoo.data.features.feature_stack import open_hdf5
from avvp_zoo.errors import AVVPError, format_truncated_list
from avvp_zoo.utils.console import show_progress
from avvp_zoo.utils.writing import atomic_write, remove_partial_files

_CORRUPTION_ERRORS = (zipfile.BadZipFile, tarfile.TarError, BadGzipFile, zlib.error, lzma.LZMAError, EOFError)
# Unpacking small files is bound by the latency of fsync, which threads overlap.
_WRITER_THREAD_COUNT = 16
_COMPRESSED_TAR_SIGNATURES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    is_regular: bool  # neither a link nor a device
    open: Callable[[], IO[bytes] | None]
    crc32: int | None = None  # tar has no checksum per member

    @cached_property
    def path(self) -> PureWindowsPath:
        """The path by Windows' rules, which recognise both separators and drive letters."""
        return PureWindowsPath(self.name)

    def read_bytes(self) -> bytes:
        """Return the content. zipfile verifies its CRC-32."""
        file = self.open()
        assert file, "Only regular files are read."
        with file:
            return file.read()

    def is_identical_to(self, path: Path) -> bool:
        """Compare with a file. A zip member is compared by its CRC-32, so a remote one is not downloaded."""
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        content = path.read_bytes()
        return content == self.read_bytes() if self.crc32 is None else zlib.crc32(content) == self.crc32


@dataclass(frozen=True)
class Extraction:
    """The members of one archive that match the requested patterns."""

    source: str  # names the archive in messages
    root: Path
    targets: list[tuple[Member, Path]]  # in the order of the archive
    file_names: dict[str, set[str]]  # by pattern

    @cached_property
    def pending_members(self) -> dict[Path, Member]:
        """The members that are not in the data root yet, by target path."""
        return {
            path: member for member, path in reversed(self.targets) if not path.exists(follow_symlinks=False)
        }

    @property
    def required_bytes(self) -> int:
        return compute_disk_usage(member.size for member in self.pending_members.values())

    def write_files(self) -> None:
        """Write the pending members, and raise if an existing file differs from its member."""
        for directory in {path.parent for _, path in self.targets}:
            remove_partial_files(directory)
        require_space(self.root, self.required_bytes, f"Unpacking {self.source}")
        new_files = [
            (member, path) for member, path in self.targets if self.pending_members.get(path) is member
        ]
        with (
            show_progress(f"Unpacking {Path(self.source).name}", len(new_files)) as advance,
            ThreadPoolExecutor(_WRITER_THREAD_COUNT) as executor,
        ):
            writes = deque[Future[None]]()
            for member, path in new_files:
                if len(writes) == 2 * _WRITER_THREAD_COUNT:  # This bounds the content held in memory.
                    writes.popleft().result()
                writes.append(executor.submit(_write_file, path, member.read_bytes()))
                advance(1)
            for write in writes:
                write.result()
        conflicts = [
            path
            for member, path in self.targets
            if self.pending_members.get(path) is not member and not member.is_identical_to(path)
        ]
        if conflicts:
            raise AVVPError(
                f"These files differ from those in {self.source} and were not replaced: "
                f"{format_truncated_list(conflicts)}. To get the published files, move yours away and run "
                "the command again."
            )


def _write_file(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def format_redownload_hint(archive: Archive) -> str:
    return f"Delete it and download it again, with `avvp prepare` or from {archive.host.page_url}."


def _reject_web_page(path: Path, archive: Archive) -> None:
    if is_web_page(path):
        raise AVVPError(f"{path} is {WEB_PAGE_ERROR}. {format_redownload_hint(archive)}")


def install_hdf5(path: Path, archive: Archive, root: Path, keep_source: bool) -> None:
    """Move the HDF5 file at `path` into `root`, or copy it if `keep_source` is set."""
    _reject_web_page(path, archive)
    with open_hdf5(path):  # The header holds the file size, so a truncated file does not open.
        pass
    if not keep_source:
        path.rename(root / archive.name)
        return
    require_space(root, path.stat().st_size, f"Copying {path}")
    remove_partial_files(root, archive.name)
    with path.open("rb") as source, atomic_write(root / archive.name) as target:
        shutil.copyfileobj(source, target)


def plan_extraction(
    members: Sequence[Member], archive: Archive, patterns: Sequence[str], root: Path, source: str
) -> Extraction:
    """Match `members` to `patterns` by file name suffix, or else by the name of the parent directory."""
    for member in members:
        if not member.is_regular or member.path.anchor or ".." in member.path.parts:
            raise AVVPError(
                f"{source} contains {member.name!r}, which is a link or a path outside the archive, so "
                f"nothing was unpacked. {format_redownload_hint(archive)}"
            )
    member_globs = {}
    for pattern in patterns:
        path = PurePosixPath(pattern)
        # In an archive with one kind of file, directory names are irrelevant.
        needs_parent = path.name == "*.npy" and len(archive.patterns) > 1
        member_globs[pattern] = f"{path.parent.name}/{path.name}" if needs_parent else path.name
    targets = []
    file_names = {pattern: set[str]() for pattern in patterns}
    for member in members:
        for pattern, member_glob in member_globs.items():
            if member.path.match(member_glob) and not member.path.name.startswith("."):  # macOS adds ._NAME
                targets.append((member, (root / pattern).with_name(member.path.name)))
                file_names[pattern].add(member.path.name)
    if unmatched_patterns := [pattern for pattern in patterns if not file_names[pattern]]:
        listing = format_truncated_list([member.name for member in members]) or "nothing"
        raise AVVPError(
            f"{source} has no files for {format_truncated_list(unmatched_patterns)}: it contains {listing}. "
            f"Check that it is the archive from {archive.host.page_url}, or unpack it under {root} yourself."
        )
    return Extraction(source, root, targets, file_names)


def list_zip_members(zip_file: zipfile.ZipFile) -> list[Member]:
    return [
        Member(
            info.filename,
            info.file_size,
            not stat.S_ISLNK(info.external_attr >> 16),
            partial(zip_file.open, info),
            info.CRC,
        )
        for info in sorted(zip_file.infolist(), key=lambda info: info.header_offset)
        if not info.is_dir()
    ]


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def is_zip_archive(path: Path) -> bool:
    return _read_header(path).startswith(b"PK")


@contextmanager
def open_archive(path: Path, archive: Archive) -> Iterator[list[Member]]:
    """Yield the members of a local archive. The format is detected, since some authors do not state it."""
    _reject_web_page(path, archive)
    header = _read_header(path)
    try:
        if is_zip_archive(path):
            with zipfile.ZipFile(path) as zip_file:
                yield list_zip_members(zip_file)
        elif not header or header.startswith(_COMPRESSED_TAR_SIGNATURES) or tarfile.is_tarfile(path):
            with path.open("rb") as file, tarfile.open(fileobj=file) as tar_file:
                yield _list_tar_members(tar_file, file, path)
        else:
            raise AVVPError(
                f"{path} is in an unsupported format: it starts with {header[:6]!r}, and only zip and tar "
                "archives can be unpacked. Unpack it with another tool, such as 7-Zip, into "
                f"{', '.join(archive.patterns)} under the data root, and run the command again."
            )
    except _CORRUPTION_ERRORS as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise AVVPError(
            f"{path} is damaged or incomplete ({cause}). {format_redownload_hint(archive)}"
        ) from error


def _list_tar_members(tar_file: tarfile.TarFile, file: IO[bytes], path: Path) -> list[Member]:
    members = []
    offset = 0
    with show_progress(f"Checking {path.name}", path.stat().st_size) as advance:
        for info in tar_file:
            if not info.isdir():
                members.append(
                    Member(info.name, info.size, info.isfile(), partial(tar_file.extractfile, info))
                )
            advance(file.tell() - offset)
            offset = file.tell()
    # gzip's only checksum is at the very end, past where tarfile stops reading.
    while tar_file.fileobj.read(1 << 20):
        pass
    return members
