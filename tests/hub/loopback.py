"""As much of the Hub's HTTP interface as the real client needs to push and pull, in memory."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_loopback_secret"


class Repo:
    def __init__(self, private):
        self.private, self.files, self.commits = private, {}, 0

    @property
    def sha(self):
        return hashlib.sha1(repr((id(self), self.commits)).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.refuse_uploads, self.cut_uploads = {}, {}, False, False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def handle_any(self):
        path = unquote(urlparse(self.path).path)
        length = int(self.headers.get("Content-Length", 0))
        if self.command == "PUT" and self.server.cut_uploads:
            return self.rfile.read(length // 2)  # and the connection closes
        self.body = self.rfile.read(length)
        if self.command == "POST" and "validate" not in path and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        for pattern, action in _ROUTES.items():
            if match := re.fullmatch(pattern.replace("REPO", r"(?P<repo>[^/]+/[^/]+?)"), path):
                parts = match.groupdict()
                if "repo" in parts and parts["repo"] not in self.server.repos:
                    break
                return action(self, **parts)
        return self.reply({"error": "not found"}, 404, X_Error_Code="RepoNotFound")

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def create(self):
        request = json.loads(self.body)
        name = f"{request.get('organization') or 'user'}/{request['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(bool(request.get("private") or request.get("visibility") == "private")))
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def info(self, repo):
        state = self.server.repos[repo]
        siblings = [{"rfilename": name} for name in state.files]
        self.reply({"id": repo, "sha": state.sha, "private": state.private, "siblings": siblings})

    def tree(self, repo, folder):
        files = self.server.repos[repo].files.items()
        entries = [{"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for n, d in files]
        self.reply([entry for entry in entries if entry["path"].startswith((folder or "/")[1:])])

    def preupload(self, repo):
        files = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {True: "lfs", False: "regular"}
        answers = [{"path": p, "uploadMode": modes[p.endswith(".safetensors")], "shouldIgnore": False} for p in files]
        self.reply({"files": answers})

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        links = [{**o, "actions": {"upload": {"href": f"{self.server.url}/blobs/{o['oid']}"}}} for o in objects]
        self.reply({"transfer": "basic", "objects": links})

    def blob(self, oid):
        self.server.blobs[oid] = self.body
        self.reply({}, 400 if self.server.refuse_uploads else 200)

    def commit(self, repo):
        state = self.server.repos[repo]
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del state.files[value["path"]]
            elif kind != "header":
                is_blob = kind == "lfsFile"
                state.files[value["path"]] = (
                    self.server.blobs[value["oid"]] if is_blob else base64.b64decode(value["content"])
                )
        state.commits += 1
        self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{state.sha}", "commitOid": state.sha})

    def resolve(self, repo, name):
        state = self.server.repos[repo]
        if name not in state.files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=state.sha)
        return self.reply(
            state.files[name], ETag=f'"{hashlib.sha1(state.files[name]).hexdigest()}"', X_Repo_Commit=state.sha
        )


_ROUTES = {
    "/api/repos/create": _Handler.create,
    "/api/validate-yaml": lambda handler: handler.reply({}),
    "/api/models/REPO/preupload/[^/]+": _Handler.preupload,
    "/api/models/REPO/commit/[^/]+": _Handler.commit,
    "/api/models/REPO/tree/[^/]+(?P<folder>/.*)?": _Handler.tree,
    "/api/models/REPO(?:/revision/[^/]+)?": _Handler.info,
    r"/REPO\.git/info/lfs/objects/batch": _Handler.batch,
    "/blobs/(?P<oid>.+)": _Handler.blob,
    "/REPO/resolve/[^/]+/(?P<name>.+)": _Handler.resolve,
}
