"""A real ComfyUI server on loopback, with the pack and the proving ground mounted."""

import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
PACK_FILES = ("__init__.py", "pyproject.toml", "binding", "js", "nodes", "workflows")
_START_SECONDS = 300


class ServerError(RuntimeError):
    """The server did not start, refused a workflow or failed to run it."""


class Client:
    """The HTTP API of a ComfyUI server."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.http = requests.Session()
        self.http.trust_env = False  # no proxy for loopback

    def get(self, path: str, **query: str) -> requests.Response:
        return self.http.get(self.url + path, params=query, timeout=120)

    def post(self, path: str, body: Any) -> requests.Response:
        return self.http.post(self.url + path, json=body, timeout=120)

    def queue(self, prompt: dict[str, Any], **extra: Any) -> str:
        response = self.post("/prompt", {"prompt": prompt, **extra})
        if not response.ok or response.json()["node_errors"]:
            raise ServerError(f"The server refused the workflow: {response.text}")
        return str(response.json()["prompt_id"])

    def result(self, job: str) -> dict[str, Any]:
        """Wait for a job, and return its outputs by node."""
        while not (history := self.get(f"/history/{job}").json()):
            time.sleep(0.05)
        for kind, detail in history[job]["status"]["messages"]:
            if kind in ("execution_error", "execution_interrupted"):
                raise ServerError(f"{detail['node_type']}: {detail.get('exception_message', kind)}")
        return dict(history[job]["outputs"])

    def run(self, prompt: dict[str, Any]) -> dict[str, Any]:
        return self.result(self.queue(prompt))

    def images(self, output: dict[str, Any]) -> list[Image.Image]:
        return [Image.open(io.BytesIO(self.get("/view", **f).content)) for f in output["images"]]


class Server(Client):
    def __init__(self, base: Path, port: int, process: subprocess.Popen[bytes]) -> None:
        super().__init__(f"http://127.0.0.1:{port}")
        self.base, self.process = base, process

    def add_model(self, folder: str, name: str) -> Path:
        """The path at which the server will find a model file."""
        (self.base / "models" / folder).mkdir(parents=True, exist_ok=True)
        return self.base / "models" / folder / name

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.get("/system_stats")
                return
            except requests.ConnectionError:
                time.sleep(0.2)
        log = (self.base / "server.log").read_text(encoding="utf-8", errors="replace")
        raise ServerError(f"ComfyUI did not start. Its log ends:\n{log[-3000:]}")


def copy_pack(custom_nodes: Path) -> Path:
    pack = custom_nodes / "semantic-binding"
    pack.mkdir(parents=True)
    for name in PACK_FILES:
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, pack / name)
    return pack


@contextmanager
def serve(
    *options: str, install: Callable[[Path], Path] = copy_pack, use_gpu: bool = False
) -> Iterator[Server]:
    """Everything the server writes goes to a temporary folder, never into the host's."""
    with tempfile.TemporaryDirectory(prefix="semantic-binding-") as scratch:
        base = Path(scratch)
        packs = install(base / "custom_nodes").parent
        shutil.copytree(ROOT / "lab" / "ground", packs / "proving-ground")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [
            *(sys.executable, str(Path(os.environ["COMFYUI_DIR"], "main.py"))),
            *([] if use_gpu else ["--cpu"]),
            *("--listen", "127.0.0.1", "--port", str(port), "--base-directory", scratch),
            *("--database-url", "sqlite:///:memory:", "--disable-api-nodes"),
            *("--disable-all-custom-nodes", "--whitelist-custom-nodes", *os.listdir(packs)),
            *("--use-pytorch-cross-attention", *options),
        ]
        with (
            (base / "server.log").open("wb") as log,
            subprocess.Popen(command, cwd=base, stdout=log, stderr=log) as process,
        ):
            try:
                server = Server(base, port, process)
                server.wait_until_up()
                yield server
            finally:
                process.kill()
