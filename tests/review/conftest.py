import asyncio
import socket
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import web
from extraction.clips import write_clip
from review.sample_events import CLASSES, EVENTS

from avvp_zoo.inference.result import ParsedVideo
from avvp_zoo.reports.prediction_files import save_video
from avvp_zoo.review.pages import refresh_pages
from avvp_zoo.review.server import ReviewServer


@pytest.fixture(scope="session")
def clip_bytes(tmp_path_factory):
    return write_clip(
        tmp_path_factory.mktemp("clip") / "a.webm", 10, "libvpx-vp9", "libopus", 48_000
    ).read_bytes()


@pytest.fixture
def videos(tmp_path, clip_bytes):
    """Three predicted videos in `out`, the least certain first."""
    parsed_videos = []
    for index, name in enumerate(["-é #1 <b>&?", "cam/b", "c"]):
        (path := tmp_path / f"in/{name}.webm").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(clip_bytes + bytes(index))
        video = ParsedVideo(
            path, 10.0, CLASSES, ("audio", "visual"), list(EVENTS), [], {}, name, 0.5 + index / 10
        )
        parsed_videos.append(replace(video, events=EVENTS[1:2]) if index else video)
        save_video(parsed_videos[-1], "out", Path("out/index.html"))
    refresh_pages(Path("out"), [])
    return parsed_videos


@pytest.fixture
def review_server(videos):
    return ReviewServer(Path("out").absolute())


@pytest.fixture
def server_url(review_server):
    """The URL of an in-process server for `out`."""
    listener = socket.create_server(("127.0.0.1", 0))
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(review_server.create_application(), shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield f"http://127.0.0.1:{listener.getsockname()[1]}/{review_server.token}/"
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
