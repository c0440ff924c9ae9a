"""Reading selected members of a remote zip archive through coalesced HTTP range requests."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from zipfile import BadZipFile

import requests
from gdown.download import DEFAULT_USER_AGENT, get_url_from_gdrive_confirmation
from gdown.exceptions import FileURLRetrievalError
from remotezip import RangeNotSupported, RemoteFetcher, RemoteZip

from avvp_zoo.data.downloads.cookies import load_google_cookies
from avvp_zoo.data.downloads.transfer import (
    TIMEOUT_SECONDS,
    RemoteFile,
    TransferError,
    retry_with_backoff,
    wrap_network_errors,
)

# Downloading a gap of this size takes about as long as another request.
_MAX_GAP_BYTES = 1 << 20
# A range is held in memory, and a retry downloads all of it again.
_MAX_RANGE_BYTES = 16 << 20


class _CoalescingFetcher(RemoteFetcher):
    """Extends the request for a member to the end of its coalesced range, which remotezip then buffers."""

    def __init__(self, url: str, session: requests.Session, size: int) -> None:
        super().__init__(url, session, support_suffix_range=False, timeout=TIMEOUT_SECONDS)
        self.size = size
        self.range_ends: dict[int, int] = {}  # exclusive, by the start of the range

    def get_file_size(self) -> int:
        return self.size

    def fetch(self, data_range: tuple[int, int | None], stream: bool = False) -> Any:
        start = data_range[0]
        if start in self.range_ends:
            data_range = (start, self.range_ends[start] - 1)
        with wrap_network_errors():
            try:
                return retry_with_backoff(super().fetch)(data_range, stream=False)
            except RangeNotSupported as error:
                raise TransferError(
                    "the host stopped answering range requests, as it does when a download quota is exceeded"
                ) from error


class RemoteZipFile(RemoteZip):
    def __init__(self, fetcher: _CoalescingFetcher) -> None:
        super().__init__(None, fetcher=lambda *args, **kwargs: fetcher)
        self._fetcher = fetcher

    def plan_ranges(self, member_names: Iterable[str]) -> dict[int, int]:
        """Coalesce the requests for these members, which must then be read in the order of their offsets.

        Returns:
            The exclusive end of each byte range, by its start.
        """
        member_ends = dict(
            pairwise([*sorted(info.header_offset for info in self.infolist()), self.start_dir])
        )
        ranges: list[tuple[int, int]] = []
        for start in sorted(self.getinfo(name).header_offset for name in member_names):
            end = member_ends[start]
            if ranges and start - ranges[-1][1] <= _MAX_GAP_BYTES and end - ranges[-1][0] <= _MAX_RANGE_BYTES:
                ranges[-1] = (ranges[-1][0], end)
            else:
                ranges.append((start, end))
        self._fetcher.range_ends = dict(ranges)
        return self._fetcher.range_ends


@retry_with_backoff
def _probe_range_support(url: str, session: requests.Session) -> str | None:
    """Return the URL that serves ranges of a zip archive, or None if `url` is no zip or ignores `Range`."""
    for _ in range(2):  # For a large file, Google Drive first sends a confirmation page.
        with session.get(
            url, headers={"Range": "bytes=0-1"}, stream=True, timeout=TIMEOUT_SECONDS
        ) as response:
            if response.status_code == requests.codes.too_many_requests or response.status_code >= 500:
                response.raise_for_status()
            if not response.headers.get("Content-Type", "").startswith("text/html"):
                is_range = response.status_code == requests.codes.partial_content
                return url if is_range and response.raw.read(2) == b"PK" else None
            try:
                url = get_url_from_gdrive_confirmation(response.text)
            except FileURLRetrievalError:  # A quota page, which a retry does not change.
                return None
    return None


@contextmanager
def open_remote_zip(remote: RemoteFile) -> Iterator[RemoteZipFile]:
    """Read the central directory of `remote`, or raise `TransferError` if it cannot be read in ranges."""
    with requests.Session() as session:
        session.headers.update({"User-Agent": DEFAULT_USER_AGENT, "Accept-Encoding": "identity"})
        if remote.cookies_file:
            session.cookies.update(load_google_cookies(remote.cookies_file))
        with wrap_network_errors():
            url = _probe_range_support(remote.url, session)
        if url is None or remote.size is None:
            raise TransferError("the host does not serve it as a zip archive with range requests")
        try:
            with RemoteZipFile(_CoalescingFetcher(url, session, remote.size)) as archive:
                yield archive
        except (BadZipFile, zlib.error, EOFError) as error:
            raise TransferError(f"the host sent damaged data ({error})") from error
