"""Stands in for the `ollama` program: the same commands, routes and files, and no model.

It notes each run in `calls.jsonl` beside itself, and `serve` fails while a file named `broken` is there.
"""

import hashlib
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HERE = Path(sys.argv[0]).parent
STORE = Path(os.environ["OLLAMA_MODELS"])


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def blob(content):
    digest = hashlib.sha256(content).hexdigest()
    write(STORE / "blobs" / f"sha256-{digest}", content)
    return {"digest": f"sha256:{digest}"}


def create(model, modelfile):
    source = Path(Path(modelfile).read_text().split('"""')[1])
    weights = (source / "model.safetensors" if source.is_dir() else source).read_bytes()
    blob(weights)
    if not weights.startswith(b"GOOD"):
        sys.exit("Error: unsupported architecture")
    manifest = {"config": blob(b"{}"), "layers": [blob(b"converted " + weights[:10])]}
    write(STORE / "manifests" / model.replace(":", "/"), json.dumps(manifest).encode())


class Routes(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"model_info": {"general.architecture": "llama", "llama.context_length": 2048}}')


with (HERE / "calls.jsonl").open("a") as calls:
    calls.write(json.dumps({"command": sys.argv[1], "env": dict(os.environ)}) + "\n")
if sys.argv[1] == "create":
    create(sys.argv[2], sys.argv[4])
elif (HERE / "broken").exists():
    sys.exit("Error: illegal instruction")
else:
    host, port = os.environ["OLLAMA_HOST"].split(":")
    server = ThreadingHTTPServer((host, int(port)), Routes)
    print(f'msg="Listening on {host}:{server.server_port} (version 0)"', file=sys.stderr, flush=True)
    server.serve_forever()
