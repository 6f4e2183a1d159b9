"""Start the user's own Chrome, Edge or Chromium without a window, and serve it files on the loopback interface."""

from __future__ import annotations

import atexit
import contextlib
import os
import secrets
import shutil
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from .engines.session import CannotStart

OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
WITH_WEBGPU = ["--enable-unsafe-webgpu", "--enable-gpu", "--ignore-gpu-blocklist"]
WITH_VULKAN = ["--enable-features=Vulkan", "--use-angle=vulkan", "--disable-vulkan-surface"]
LONGEST_TMPDIR = 55  # Chromium puts a socket there, and does not start if its path is too long
CONTENT_TYPES = {".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm", ".html": "text/html"}
POLICY = "default-src 'self' blob: data: 'unsafe-inline' 'unsafe-eval'"


def launch(playwright: Any, path: str, is_offline: bool = True) -> Any:
    """Without a GPU, WebGPU runs on the browser's own software adapter."""
    has_gpu_on_linux = sys.platform == "linux" and any(map(os.path.exists, ("/dev/dri", "/dev/nvidiactl")))
    flags = [*WITH_WEBGPU, *(WITH_VULKAN if has_gpu_on_linux else ()), *(OFFLINE if is_offline else ())]
    on_path = filter(None, map(shutil.which, ("google-chrome", "microsoft-edge", "chromium", "chromium-browser")))
    choices: list[dict[str, str]] = [{"executable_path": found} for found in ([path] if path else on_path)]
    # A crash dump holds the model. Without this variable it would go among the reports of the user's everyday browser.
    dumps = tempfile.mkdtemp(prefix="crash-dumps-")
    atexit.register(shutil.rmtree, dumps, ignore_errors=True)
    environment = {**os.environ, "BREAKPAD_DUMP_LOCATION": dumps}
    if len(environment.get("TMPDIR", "")) > LONGEST_TMPDIR:
        del environment["TMPDIR"]
    said = ""
    for choice in [
        *choices,
        *([] if path else [{"channel": "chrome"}, {"channel": "msedge"}, {"channel": "chromium"}]),
    ]:
        try:
            return playwright.chromium.launch(args=flags, env=environment, **choice)
        except Exception as error:
            said = said or (f" ({str(error).splitlines()[0]})" if choices else "")
    raise CannotStart(f"no browser starts{said}", "install Chrome, Edge or Chromium, or name one with browser=PATH")


class Server:
    """What it holds is secret, so each address begins with a token that only the page is told."""

    def __init__(self) -> None:
        self.held: dict[str, bytes | Path] = {}  # by name; the page may also post to one
        server, prefix = self, f"/{secrets.token_urlsafe(24)}/"

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def held_name(self) -> str:
                return (
                    self.path[len(prefix) :]
                    if secrets.compare_digest(self.path[: len(prefix)].encode(), prefix.encode())
                    else ""
                )

            def do_GET(self) -> None:
                content = server.held.get(self.held_name())
                self.answer(content.read_bytes() if isinstance(content, Path) else content)

            def do_POST(self) -> None:
                if self.held_name():
                    server.held[self.held_name()] = self.rfile.read(int(self.headers["Content-Length"]))
                self.answer(b"" if self.held_name() else None)

            def answer(self, content: bytes | None) -> None:
                self.close_connection = content is None
                self.send_response(404 if content is None else 200)
                self.send_header("Content-Type", CONTENT_TYPES.get(Path(self.path).suffix, "application/octet-stream"))
                self.send_header("Content-Length", str(len(content or b"")))
                self.send_header("Content-Security-Policy", POLICY)
                self.send_header("Access-Control-Allow-Origin", "*")
                self.send_header("Cache-Control", "no-store")
                self.end_headers()
                with contextlib.suppress(OSError):
                    self.wfile.write(content or b"")

            def log_message(self, *_: Any) -> None:
                pass

        listening = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{listening.server_port}{prefix}"
        threading.Thread(target=listening.serve_forever, daemon=True).start()

    def hold_release(self, package: Path) -> None:
        self.held.update({path.name: path for path in (package / "dist").iterdir()})
