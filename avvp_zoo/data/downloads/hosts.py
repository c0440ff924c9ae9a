"""The services that host published files. Each resolves a file name to a download URL."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Protocol

import gdown
from huggingface_hub import get_hf_file_metadata, hf_hub_url

from avvp_zoo.data.downloads.transfer import (
    TIMEOUT_SECONDS,
    RemoteFile,
    TransferError,
    retry_with_backoff,
    wrap_network_errors,
)
from avvp_zoo.errors import format_truncated_list


@dataclass
class DriveSession:
    """The Google Drive state of one `prepare` call: its cookies, and the directories that it has listed."""

    cookies_file: str | None = None
    _listings: dict[str, dict[str, str] | TransferError] = field(default_factory=dict)

    def list_directory(self, directory_id: str) -> dict[str, str]:
        """Return the file IDs by file name. The result is cached, even if it is a failure."""
        if directory_id not in self._listings:
            try:
                self._listings[directory_id] = self._fetch_listing(directory_id)
            except TransferError as error:
                self._listings[directory_id] = error
        if isinstance(listing := self._listings[directory_id], TransferError):
            raise listing
        return listing

    @retry_with_backoff  # gdown's `retries` covers file bodies only.
    def _fetch_listing(self, directory_id: str) -> dict[str, str]:
        with wrap_network_errors():
            files = gdown.download_folder(
                id=directory_id,
                skip_download=True,
                quiet=True,
                use_cookies=self.cookies_file is not None,
                cookies_file=self.cookies_file,
                timeout=TIMEOUT_SECONDS,
            )
        return {PurePath(file.path).name: file.id for file in files if not isinstance(file, str)}


class Host(Protocol):
    @property
    def page_url(self) -> str:
        """The web page from which the files can be downloaded with a browser."""

    def resolve_file(self, name: str, session: DriveSession) -> RemoteFile: ...


@dataclass(frozen=True)
class GitHubDirectory:
    repository: str
    commit: str
    directory: str

    @property
    def page_url(self) -> str:
        return f"https://github.com/{self.repository}/tree/{self.commit}/{self.directory}"

    def resolve_file(self, name: str, session: DriveSession) -> RemoteFile:
        return RemoteFile(
            f"https://raw.githubusercontent.com/{self.repository}/{self.commit}/{self.directory}/{name}"
        )


@dataclass(frozen=True)
class GitHubSnapshot:
    """The zip archive of one commit, which GitHub generates on request."""

    repository: str
    commit: str

    @property
    def file_name(self) -> str:
        """The name under which a browser saves the archive."""
        return f"{self.repository.partition('/')[2]}-{self.commit}.zip"

    @property
    def page_url(self) -> str:
        return f"https://github.com/{self.repository}/archive/{self.commit}.zip"

    def resolve_file(self, name: str, session: DriveSession) -> RemoteFile:
        return RemoteFile(self.page_url, may_ignore_ranges=True)


@dataclass(frozen=True)
class HubDataset:
    repository: str
    revision: str | None = None  # by default the latest

    @property
    def page_url(self) -> str:
        tree = f"/tree/{self.revision}" if self.revision else ""
        return f"https://huggingface.co/datasets/{self.repository}{tree}"

    def resolve_file(self, name: str, session: DriveSession) -> RemoteFile:
        revision_url = hf_hub_url(self.repository, name, repo_type="dataset", revision=self.revision)
        with wrap_network_errors():
            metadata = get_hf_file_metadata(revision_url, token=False, timeout=TIMEOUT_SECONDS)
        # The commit ties the bytes to this size and checksum. Only the ETag of an LFS file is a SHA-256.
        commit_url = hf_hub_url(self.repository, name, repo_type="dataset", revision=metadata.commit_hash)
        sha256 = metadata.etag if re.fullmatch("[0-9a-f]{64}", metadata.etag or "") else None
        return RemoteFile(commit_url, metadata.size, sha256)


@dataclass(frozen=True)
class DriveFile:
    id: str

    @property
    def page_url(self) -> str:
        return f"https://drive.google.com/file/d/{self.id}/view"

    def resolve_file(self, name: str, session: DriveSession) -> RemoteFile:
        return RemoteFile(f"https://drive.google.com/uc?id={self.id}", cookies_file=session.cookies_file)


@dataclass(frozen=True)
class DriveDirectory:
    id: str

    @property
    def page_url(self) -> str:
        return f"https://drive.google.com/drive/folders/{self.id}"

    def resolve_file(self, name: str, session: DriveSession) -> RemoteFile:
        file_ids = session.list_directory(self.id)
        if name not in file_ids:
            listing = format_truncated_list(sorted(file_ids), 10) or "nothing"
            raise TransferError(f"it is not in the Google Drive directory, which contains {listing}")
        return DriveFile(file_ids[name]).resolve_file(name, session)
