"""A mock of the hub's API on the loopback interface, as https://huggingface.co/docs/hub/api and Git LFS describe it.

    with mock_hub(monkeypatch) as hub:
        push_folder(folder, "name")
    hub.repos["me/name"].files  # Each path's bytes.

The hub's real client talks to it, and is stopped from reaching any other address.
"""

import base64
import hashlib
import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx2
from huggingface_hub import close_session, constants
from serving import served
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

USER = "me"
TOKEN = "hf_" + "Mock" * 9


@dataclass
class Repo:
    private: bool
    branches: dict[str, dict[str, bytes]] = field(default_factory=lambda: {"main": {}})
    messages: list[str] = field(default_factory=list)

    @property
    def files(self):
        return self.branches["main"]

    def download(self, folder, branch="main"):
        for name, content in self.branches[branch].items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        return Path(folder)


def refusal(status, message, code=None):
    return JSONResponse({"error": message}, status, {"X-Error-Code": code} if code else {})


class Hub:
    def __init__(self):
        self.url = ""
        self.repos: dict[str, Repo] = {}
        self.requests: list[str] = []
        self.failing: str | None = None
        """Requests whose path holds this text are refused, as when the owner's storage is full."""
        self._blobs: dict[str, bytes] = {}
        model = "/api/models/{owner}/{name}"
        routes = [
            ("POST", "/api/repos/create", self._create),
            ("POST", "/api/validate-yaml", lambda body: {"errors": [], "warnings": []}),
            ("GET", model, self._info),
            ("GET", model + "/revision/{branch}", self._info),
            ("GET", model + "/tree/{branch}", self._tree),
            ("POST", model + "/branch/{new}", self._branch),
            ("POST", model + "/preupload/{branch}", self._preupload),
            ("POST", model + "/commit/{branch}", self._commit),
            ("POST", "/{owner}/{name}.git/info/lfs/objects/batch", self._batch),
            ("PUT", "/storage/{oid}", self._store),
        ]
        self.app = Starlette(routes=[Route(path, self._guarded(act), methods=[verb]) for verb, path, act in routes])

    def _guarded(self, act):
        async def endpoint(request):
            given, path = dict(request.path_params), request.url.path
            self.requests.append(f"{request.method} {path}")
            if self.failing and self.failing in path:
                return refusal(400, "The storage limit is reached.")
            # Large files go to signed addresses, which take no token.
            if "oid" not in given and request.headers.get("authorization") != f"Bearer {TOKEN}":
                return refusal(401, "Invalid username or password.")
            if "owner" in given:
                given["id"] = f"{given.pop('owner')}/{given.pop('name')}"
                if given["id"] not in self.repos:
                    return refusal(404, "Repository not found", "RepoNotFound")
                if given.get("branch", "main") not in self.repos[given["id"]].branches:
                    return refusal(404, "Invalid rev id", "RevisionNotFound")
            answer = act(await request.body(), **given)
            return answer if isinstance(answer, Response) else JSONResponse(answer)

        return endpoint

    def _create(self, body):
        asked = json.loads(body)
        id = f"{asked.get('organization') or USER}/{asked['name']}"
        if not id.startswith(f"{USER}/"):
            return refusal(403, "You don't have the rights to create a model under this namespace.")
        if id in self.repos:
            return JSONResponse({"error": "You already created this model repo", "url": f"{self.url}/{id}"}, 409)
        self.repos[id] = Repo(private=asked.get("visibility") == "private" or bool(asked.get("private")))
        return {"url": f"{self.url}/{id}"}

    def _info(self, body, id, branch="main"):
        return {"id": id, "private": self.repos[id].private, "sha": f"{len(self.repos[id].messages):040x}"}

    def _tree(self, body, id, branch):
        return [
            {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for path, content in self.repos[id].branches[branch].items()
        ]

    def _branch(self, body, id, new):
        if new in (branches := self.repos[id].branches):
            return refusal(409, "Reference already exists")
        branches[new] = dict(branches["main"])
        return {}

    def _preupload(self, body, id, branch):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = ["lfs" if path.endswith((".safetensors", ".gguf", ".bin")) else "regular" for path in paths]
        return {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)]
        }

    def _batch(self, body, id):
        objects = json.loads(body)["objects"]
        for wanted in objects:
            if wanted["oid"] not in self._blobs:
                wanted["actions"] = {"upload": {"href": f"{self.url}/storage/{wanted['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def _store(self, body, oid):
        if hashlib.sha256(body).hexdigest() != oid:
            return refusal(400, "The checksum does not match.")
        self._blobs[oid] = body
        return {}

    def _commit(self, body, id, branch):
        repo = self.repos[id]
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header":
                repo.messages.append(value["summary"])
            elif kind == "deletedFile":
                del repo.branches[branch][value["path"]]
            else:
                content = self._blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                repo.branches[branch][value["path"]] = content
        oid = f"{len(repo.messages):040x}"
        return {"success": True, "commitOid": oid, "commitUrl": f"{self.url}/{id}/commit/{oid}"}


def log_out(monkeypatch):
    """Hide any token that the machine has."""
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(Path("no-token").absolute()))


@contextmanager
def mock_hub(monkeypatch):
    """Yields a `Hub`, to which this process is logged in. `log_out` takes the token away."""
    hub = Hub()

    def only_the_mock(request):
        assert str(request.url).startswith(f"{hub.url}/"), f"{request.url} is not the mock's."

    with served(hub.app) as hub.url, monkeypatch.context() as patch:
        log_out(monkeypatch)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(
            "huggingface_hub.utils._http._GLOBAL_CLIENT_FACTORY",
            lambda: httpx2.Client(event_hooks={"request": [only_the_mock]}, trust_env=False),
        )
        close_session()
        try:
            yield hub
        finally:
            close_session()
