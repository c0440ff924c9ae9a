"""A mock of the endpoints of the Hugging Face Hub's HTTP API that publishing and loading use."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_mock"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # by repository, then by name
        self.private = {}
        self.requests = []

    def get_commit_hash(self, repository):
        return hashlib.sha1(b"".join(self.files[repository].values())).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        self.server.requests.append(f"{self.command} {self.path}")

    def send_body(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        if model_match := re.match(r"/api/models/([^/]+/[^/?]+)", self.path):
            return self.send_body({"id": model_match[1], "private": hub.private[model_match[1]]})
        file_match = re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", self.path)
        if not file_match or file_match[2] not in hub.files.get(file_match[1], {}):
            return self.send_body({}, 404, X_Error_Code="RepoNotFound")
        content = hub.files[file_match[1]][file_match[2]]
        tag = hashlib.sha1(content).hexdigest()
        return self.send_body(content, ETag=f'"{tag}"', X_Repo_Commit=hub.get_commit_hash(file_match[1]))

    do_HEAD = do_GET

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            return self.send_body({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send_body({"error": "Invalid credentials"}, 401)
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repository = f"{request['organization']}/{request['name']}"
            hub.files.setdefault(repository, {})
            hub.private.setdefault(
                repository, bool(request.get("private") or request.get("visibility") == "private")
            )
            return self.send_body({"url": f"{hub.url}/{repository}"})
        repository, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)/", self.path).groups()
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send_body(
                {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]}
            )
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.files[repository][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        commit = hub.get_commit_hash(repository)
        return self.send_body({"commitUrl": f"{hub.url}/{repository}/commit/{commit}", "commitOid": commit})
