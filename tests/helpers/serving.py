"""The model that the vLLM tests expect on a server, and a proxy that records a real server or replays one.

PYTHONPATH=tests python -m helpers.serving FOLDER
"""

import json
import sys
import threading
import urllib.error
import urllib.request
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from helpers import tiny


def write_model(folder):
    """vLLM's kernels need wider heads than the other tiny models have."""
    return tiny.save(folder, sharp=1.0, hidden_size=128, num_attention_heads=2, num_key_value_heads=1)


def ask(url, body=None):
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def _without_the_machine(path, text):
    if path == "/v1/models":
        models = [
            {"id": one["id"], "max_model_len": one["max_model_len"], "root": "-"} for one in json.loads(text)["data"]
        ]
        return json.dumps({"data": models})
    if path.startswith("/server_info"):
        return json.dumps(
            {"vllm_config": {"model_config": {"dtype": json.loads(text)["vllm_config"]["model_config"]["dtype"]}}}
        )
    return text


class Proxy(ThreadingHTTPServer):
    """With a `target`, it passes requests on and keeps the exchanges. Without, it answers from `recorded` ones.

    Each recorded answer is given once, and only to the same request. Paths under `folder` are kept relative.
    """

    def __init__(self, folder, root, target=None, recorded=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.target, self.url = str(folder), target, f"http://127.0.0.1:{self.server_port}"
        self.root = root  # the model's folder
        self.exchanges, self.left = [], defaultdict(deque)
        self.trouble = lambda path: None  # may wait, or give a status to answer with; 0 drops the connection
        for path, body, *answer in recorded:
            self.left[path, body].append(answer)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def answer(self, path, body):
        request = json.loads(body or "{}")
        weights = request.get("lora_path") or request.get("kwargs", {}).get("weights_path")
        if weights and not list(Path(weights).glob("*.safetensors")):
            return 400, f"no weights in {weights}"
        key = path, body and body.decode().replace(self.folder, "FOLDER").replace(str(Path(self.folder).parent), "TMP")
        if not self.target:
            return self.left[key].popleft() if self.left[key] else (400, f"not in the recording: {key}")
        status, text = ask(self.target + path, body)
        text = _without_the_machine(path, text) if status == 200 else text
        self.exchanges.append([*key, status, text])
        return status, text

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self, body=None):
        status, text = self.server.trouble(self.path), "trouble"
        if status is None:
            status, text = self.server.answer(self.path, body)
            text = text.replace('"root": "-"', f'"root": {json.dumps(self.server.root)}')
        if status:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    def do_POST(self):
        self.do_GET(self.rfile.read(int(self.headers["Content-Length"])))

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    write_model(sys.argv[1])
