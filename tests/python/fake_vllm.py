"""A program with the command line and the fault-tolerance interface of `vllm serve`, and no model.

Its MODEL is a folder, to whose file `instructions` it adds each recovery that it is told to make.
A GET of /fault makes it stop as after a failed step, and one of /hang leaves it in its step.
"""

import argparse
import http.server
import json
import os
import signal
import sys
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("model", type=Path)
parser.add_argument("--port", type=int)
parser.add_argument("--data-parallel-rank", type=int, dest="rank")
parser.add_argument("--api-key")
parser.add_argument("--failing-rank", type=int, default=-1)
parser.add_argument("--rank-that-stops-badly", type=int, default=-1)
options, _ = parser.parse_known_args(sys.argv[sys.argv.index("serve") + 1 :])
engine = {"id": options.rank, "status": "healthy"}


class Handler(http.server.BaseHTTPRequestHandler):
    def _answer(self, code, body):
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        if not self.path.startswith("/v1/"):
            status = {"/fault": "unhealthy", "/hang": "diagnosing"}.get(self.path)
            engine["status"] = status or engine["status"]
            self._answer(200, {"rank": options.rank, "pid": os.getpid()})
        elif options.api_key and self.headers["Authorization"] != f"Bearer {options.api_key}":
            self._answer(401, {})
        else:
            self._answer(200, {"engines": [engine]})

    def do_POST(self):
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if order["instruction"] == "pause" and engine["status"] == "healthy":
            engine["status"] = "unhealthy"
        elif order["instruction"] != "pause" and engine["status"] == "unhealthy":
            with (options.model / "instructions").open("a") as file:
                file.write(json.dumps(order | {"rank": options.rank}) + "\n")
            if (options.model / "refuse").exists():
                failure = {"last_ft_request_id": order["request_id"], "ft_error": "no room"}
                engine.update(failure, ft_state="failed")
            else:
                engine["status"] = "healthy"
        self._answer(202, {})

    def log_message(self, *_):
        pass


if options.rank == options.failing_rank:
    sys.exit(9)
signal.signal(signal.SIGTERM, lambda *_: os._exit(options.rank == options.rank_that_stops_badly))
http.server.HTTPServer(("127.0.0.1", options.port), Handler).serve_forever()
