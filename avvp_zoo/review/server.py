"""`avvp review`: a local server for the pages of a prediction directory, which saves their edits."""

import asyncio
import secrets
import socket
import threading
import webbrowser
from collections.abc import Awaitable, Callable
from contextlib import suppress
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web

from avvp_zoo.data.tables import MEDIA_SUFFIXES
from avvp_zoo.errors import AVVPError
from avvp_zoo.inference.records import read_record, read_records
from avvp_zoo.inference.result import ParsedVideo
from avvp_zoo.inference.reviews import REVIEWED_TABLE
from avvp_zoo.review.pages import get_playable_path, render_index, render_page
from avvp_zoo.review.store import StaleEditError, load_table, save_edit, update_table

_MAX_REQUEST_BYTES = 64 << 20
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",  # The token is in the URL.
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' data:; frame-ancestors 'none'",
}
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class ReviewServer:
    """Serves one directory under `/TOKEN/`. A cookie would also be sent to other users' local servers."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.token = secrets.token_urlsafe(24)

    def create_application(self) -> web.Application:
        application = web.Application(
            middlewares=[self._authorize_request], client_max_size=_MAX_REQUEST_BYTES
        )
        application.router.add_get("/{token}/", self._get_index)
        application.router.add_get("/{token}/media", self._get_media)
        application.router.add_get(f"/{{token}}/{REVIEWED_TABLE}", self._get_table)
        application.router.add_put("/{token}/review", self._put_review)
        application.router.add_get("/{token}/{name:.+}.html", self._get_page)
        return application

    @web.middleware
    async def _authorize_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Reject a foreign origin, a foreign host or a wrong token, and convert errors to plain text."""
        is_local = request.host.partition(":")[0] in ("127.0.0.1", "localhost")
        is_same_origin = request.headers.get("Origin") in (None, f"http://{request.host}")
        token = request.raw_path.split("/")[1].encode("utf-8", "replace")
        if not (is_local and is_same_origin and secrets.compare_digest(token, self.token.encode())):
            raise web.HTTPForbidden(text="Open the full URL that `avvp review` printed.")
        try:
            response = await handler(request)
        except StaleEditError as error:
            raise web.HTTPConflict(text=str(error)) from error
        except (AVVPError, OSError) as error:
            raise web.HTTPInternalServerError(text=str(error)) from error
        response.headers.update(_HEADERS)
        return response

    def _find_video(self, name: str) -> ParsedVideo:
        is_inside = not Path(name).anchor and ".." not in Path(name).parts
        if not is_inside or (video := read_record(self.directory, name)) is None:
            raise web.HTTPNotFound(text="This directory has no such video.")
        return video

    async def _get_index(self, request: web.Request) -> web.StreamResponse:
        return web.Response(text=render_index(self.directory, served=True), content_type="text/html")

    async def _get_page(self, request: web.Request) -> web.StreamResponse:
        page = render_page(self._find_video(request.match_info["name"]), self.directory, served=True)
        return web.Response(text=page, content_type="text/html")

    async def _get_table(self, request: web.Request) -> web.StreamResponse:
        return web.FileResponse(
            self.directory / REVIEWED_TABLE, headers={"Content-Disposition": "attachment"}
        )

    async def _get_media(self, request: web.Request) -> web.StreamResponse:
        video = self._find_video(request.query.get("name", ""))
        path = get_playable_path(video, self.directory)
        # A record is untrusted, so it must not expose any file other than its recording.
        is_media = path.resolve().suffix.lower() in MEDIA_SUFFIXES
        if not is_media or (path == video.path and not video.source_video.is_at_stored_path()):
            raise web.HTTPNotFound(text="The video has moved.")
        return web.FileResponse(path)

    async def _put_review(self, request: web.Request) -> web.StreamResponse:
        video = self._find_video(request.query.get("name", ""))
        try:
            revision = save_edit(self.directory, video, await request.json())
        except (KeyError, TypeError, ValueError) as error:
            raise web.HTTPBadRequest(text=f"That is not a valid review: {error}.") from error
        return web.json_response({"revision": revision})


async def _run_server(server: ReviewServer, listener: socket.socket, open_browser: bool) -> None:
    runner = web.AppRunner(server.create_application(), access_log=None)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/{server.token}/"
    print(
        f"Reviewing {server.directory} at {url}\nEvery edit is saved at once. Press Ctrl-C to stop.",
        flush=True,
    )
    with TemporaryDirectory() as private_dir:
        if open_browser:  # Other users can read a browser's command line, so the token goes through a file.
            redirect_path = Path(private_dir, "review.html")
            redirect_path.write_text(f'<meta http-equiv="refresh" content="0;url={escape(url)}">', "utf-8")
            threading.Thread(target=webbrowser.open, args=[redirect_path.as_uri()], daemon=True).start()
        await asyncio.Event().wait()


def serve_reviews(
    directory: Path, port: int = 0, open_browser: bool = True, table_path: Path | None = None
) -> None:
    """Serve a prediction directory until interrupted, after importing any reviews in `table_path`."""
    if not directory.is_dir() or not read_records(directory):
        raise AVVPError(f"{directory} holds no predictions. Give the --out directory of `avvp predict`.")
    if table_path is not None:
        load_table(directory, table_path)
    update_table(directory)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise AVVPError(
            f"Cannot listen on port {port}: {error}. Use --port 0 to pick a free port."
        ) from error
    with listener, suppress(KeyboardInterrupt):
        asyncio.run(_run_server(ReviewServer(directory), listener, open_browser))
