"""A loopback server that answers at the paths of GitHub, Google Drive and Hugging Face."""

import hashlib
import io
import random
import socket
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from huggingface_hub import constants
from requests.adapters import HTTPAdapter

QUOTA_PAGE = (
    b"<!DOCTYPE html><html><head><title>Google Drive - Quota exceeded</title></head><body>"
    b'<p class="uc-error-subcaption">Too many users have viewed or downloaded this file recently.</p>'
    b"</body></html>"
)
HAN_PATH = "/YapengTian/AVVP-ECCV20/fde56118f2c2e7c19188dfefa2569a37b70054fe/data"
VALOR_PATH = "/datasets/NTUBarista/valor_features/resolve"
HUB_COMMIT = "c" * 40
UWAV_PATH = "/datasets/NTUBarista/uwav_features/resolve"
UWAV_COMMIT = "71dcb419fb8ff88ce289b396470abdf8b597f27e"
HUB_COMMITS = {
    f"{VALOR_PATH}/main": HUB_COMMIT,
    f"{VALOR_PATH}/{HUB_COMMIT}": HUB_COMMIT,
    f"{UWAV_PATH}/{UWAV_COMMIT}": UWAV_COMMIT,
}
AVE_PATH = "/YapengTian/AVE-ECCV18/93f843fed72fb17394df76330df958b0c2dbde76/data"
LFAV_PATH = "/GeWu-Lab/LFAV/e17ad4d8d42355f568f2c0248476cc5ea07bbb1f/LFAV_dataset"
AUDIOSET_PATHS = (
    "/cai525/Transformer4SED/becbea2a265ed361e244d1c9ca5b1fce15620d7c/meta/audioset_strong/hierarchical",
    "/jramcast/music-genre-classification-audioset/archive",
)
FEATS_ID = "10CeaI1G9uIyz5dKnd7XTeH9-qOehC7CL"
DRIVE_IDS = {
    "feats.zip": FEATS_ID,
    "lfav_vggish.zip": "1bvTBotLHnPGIeIAkkgMWK7wcWjZ5xbfo",
    "lfav_res18.zip": "14p4jgDo-tteeZPzRBbEq1982tT-uxviZ",
    "lfav_r2plus1d_18.zip": "1FfLpS0PLPXNJ28SqqYLb_vBATlUWnDvK",
    "audio_feature.h5": "1F6p4BAOY-i0fDXUOhG7xHuw_fnO5exBS",
    "visual_feature.h5": "1hQwbhutA3fQturduRnHMyfRqdrRHgmC9",
    "visual_feature_noisy.h5": "1I3OtOHJ8G1-v5G2dHIGCfevHQPn-QyLh",
}
DRIVE_DIRECTORY_SUFFIXES = {
    "1X4eoCPPtqi0_IKd2JGOv_q383xd27Ybb": ".json",
    "1xcNnXLVfd7cJEoGUvJYHerCXQnKFoPS-": ".gz",
}


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def make_zip(files, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_tar(files):
    """A string value makes a symlink to that target."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=0) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def get_drive_id(name):
    return DRIVE_IDS.get(name) or compute_sha256(name.encode())[:33]


class MockHosts(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.files = files
        self.substitutes = {}  # by name, the content that is sent instead
        self.drop_after_bytes = {}  # by name, the bytes sent before each connection drops
        self.supports_ranges = True
        self.drive_cookie = None  # if set, Drive sends its quota page to requests without it
        self.listing_failures = 0  # the number of Drive directory listings that fail with HTTP 503
        self.on_range = lambda name, start, end: None  # called before a bounded range is sent
        self.requests = []  # (path, Cookie header)
        self.offsets = {}  # by name, the start of each open-ended transfer
        self.ranges = {}  # by name, the (start, end) of each bounded range request

    def handle_error(self, request, client_address):
        """Clients disconnect once they know a file's size."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Cookie")))
        url, files = urlsplit(self.path), self.server.files
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        directory, _, name = url.path.rpartition("/")
        drive_name = {get_drive_id(file_name): file_name for file_name in files}.get(query.get("id"))
        if name == "embeddedfolderview" and self.server.listing_failures:
            self.server.listing_failures -= 1
            self.send_headers(503, 0, {})
        elif drive_name and self.server.drive_cookie not in (None, self.headers.get("Cookie")):
            self.send_page(QUOTA_PAGE)
        elif name == "embeddedfolderview":
            names = [
                file_name for file_name in files if file_name.endswith(DRIVE_DIRECTORY_SUFFIXES[query["id"]])
            ]
            links = [
                f'<a href="https://drive.google.com/file/d/{get_drive_id(file_name)}/view">{file_name}</a>'
                for file_name in names
            ]
            self.send_page(f"<html><title>UnAV</title>{''.join(links)}</html>".encode())
        elif name == "uc" and drive_name:  # The warning that a large file was not scanned for viruses.
            self.send_page(
                b'<html><form id="download-form" action="https://drive.usercontent.google.com/download">'
                + f'<input type="hidden" name="id" value="{query["id"]}"></form></html>'.encode()
            )
        elif name == "download" and drive_name:
            self.send_file(drive_name)
        elif directory in HUB_COMMITS and name in files:
            headers = {
                "Location": f"http://cdn.invalid/cdn/{name}",
                "X-Repo-Commit": HUB_COMMITS[directory],
                "X-Linked-Etag": f'"{compute_sha256(files[name])}"',
                "X-Linked-Size": len(files[name]),
            }
            self.send_headers(302, 0, headers)
        elif (
            directory
            in (HAN_PATH, AVE_PATH, *AUDIOSET_PATHS, f"{LFAV_PATH}/{name.partition('_')[0]}", "/cdn")
            and name in files
        ):
            self.send_file(name)
        else:
            self.send_headers(404, 0, {})

    do_HEAD = do_GET

    def send_headers(self, status, length, headers):
        self.send_response(status)
        for key, value in {"Content-Length": length, **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()

    def send_page(self, content):
        self.send_headers(200, len(content), {"Content-Type": "text/html; charset=utf-8"})
        self.wfile.write(content)

    def send_file(self, name):
        server = self.server
        header = self.headers.get("Range") if server.supports_ranges else None
        first, last = (header or "bytes=0-").removeprefix("bytes=").split("-")
        start, end = int(first), int(last) + 1 if last else None
        if end:
            server.ranges.setdefault(name, []).append((start, end))
            server.on_range(name, start, end)
        else:
            server.offsets.setdefault(name, []).append(start)
        content = server.substitutes.get(name, server.files[name])
        if content == QUOTA_PAGE:
            return self.send_page(content)
        body = content[start:end]
        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
        if header:
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        self.send_headers(206 if header else 200, len(body), headers)
        self.wfile.write(body[: server.drop_after_bytes.get(name)])


@contextmanager
def serve_hosts(monkeypatch, files):
    """Serve `files` by name, and send every request to the loopback server."""
    server = MockHosts(dict(files))
    send, resolve = HTTPAdapter.send, socket.getaddrinfo

    def send_to_loopback(adapter, request, **options):
        request.url = urlsplit(request.url)._replace(scheme="http", netloc=server.address).geturl()
        return send(adapter, request, **options | {"proxies": {}})

    def resolve_only_loopback(host, *args, **options):
        assert host == "127.0.0.1"
        return resolve(host, *args, **options)

    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, f"http://{server.address}")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(HTTPAdapter, "send", send_to_loopback)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_loopback)
    monkeypatch.setattr(random, "uniform", lambda low, high: 0)  # no backoff between retries
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
