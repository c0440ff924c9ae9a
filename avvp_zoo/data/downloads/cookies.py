"""The Google cookies of a browser session, with which Google Drive applies a signed-in user's quota."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from http.cookiejar import MozillaCookieJar
from pathlib import Path

from avvp_zoo.errors import AVVPError
from avvp_zoo.utils.paths import PathLike

_EXPORT_HINT = (
    "Sign in to Google Drive in a browser, and export its cookies in the Netscape cookies.txt format."
)


def load_google_cookies(path: PathLike) -> MozillaCookieJar:
    exported_cookies, google_cookies = MozillaCookieJar(), MozillaCookieJar()
    try:
        with warnings.catch_warnings(action="ignore"):  # http.cookiejar warns about a malformed line.
            exported_cookies.load(str(path), ignore_discard=True, ignore_expires=True)
    except (OSError, UnicodeDecodeError) as error:
        # The parser's own message quotes the line, which may hold a secret.
        cause = getattr(error, "strerror", None) or "invalid format"
        raise AVVPError(f"Cannot read the cookies in {path}: {cause}. {_EXPORT_HINT}") from None
    for cookie in exported_cookies:
        cookie.expires = cookie.expires or None  # Browser extensions export session cookies with expiry 0.
        if f".{cookie.domain}".endswith(".google.com") and not cookie.is_expired():
            google_cookies.set_cookie(cookie)
    if not google_cookies:
        raise AVVPError(f"{path} has no unexpired cookie for google.com. {_EXPORT_HINT}")
    return google_cookies


@contextmanager
def copy_google_cookies(path: PathLike | None) -> Iterator[str | None]:
    """Yield a private temporary copy of the Google cookies in `path`, since gdown rewrites its file."""
    if path is None:
        yield None
        return
    cookies = load_google_cookies(Path(path).expanduser())
    with tempfile.TemporaryDirectory() as temporary_dir:
        cookies_file = str(Path(temporary_dir, "cookies.txt"))
        cookies.save(cookies_file, ignore_discard=True)
        yield cookies_file
