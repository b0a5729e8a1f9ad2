"""Servers that misbehave when they are told to: an OpenAI-compatible one, by the last message, and a search engine."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

WORDS = ["Oh", " no,", " that", " is", " hard."]


class Upstream(ThreadingHTTPServer):
    def __init__(self, answer=lambda said: "".join(WORDS)):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.script = None
        """If set, it takes a request's path and body, and gives a status and an answer or a list of events."""
        self.url, self.seen, self.release = f"http://127.0.0.1:{self.server_port}/v1", [], threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has given up is expected."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((dict(self.headers), body))
        if self.server.script:
            return self._scripted(*self.server.script(self.path, body))
        said = body["messages"][-1]["content"]
        if said == "wait":
            self.server.release.wait(60)
        self.send_response(int(said) if said.isdecimal() else 200)
        self.send_header("Content-Type", "text/event-stream" if body.get("stream") else "application/json")
        self.send_header("Retry-After", "1")
        self.end_headers()
        usage = {"prompt_tokens": 7, "completion_tokens": 5, "total_tokens": 12}
        if said.isdecimal():
            self._send({"error": {"message": f"private: {self.headers['Authorization']}"}})
        elif said == "nonsense":
            self._send({"choices": []})
        elif not body.get("stream"):
            message = {"content": self.server.answer(said)}
            self._send({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})
        else:
            for word in re.findall(r"\s*\S+", self.server.answer(said)):
                self._send({"choices": [{"delta": {"content": word}}]}, "data: ")
            if said != "short":
                self._send({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}, "data: ")

    def _scripted(self, status, answer):
        self.send_response(status)
        self.send_header("Retry-After", "7")
        self.end_headers()
        for value in answer if isinstance(answer, list) else [answer]:
            self._send(value, "data: " * isinstance(answer, list))

    def _send(self, value, prefix=""):
        self.wfile.write(f"{prefix}{value if value == '[DONE]' else json.dumps(value)}\n\n".encode())

    def log_message(self, *_):
        pass


class Searx(Upstream):
    """A SearXNG instance, which misbehaves when the query tells it to."""

    def __init__(self, results):
        super().__init__()
        self.RequestHandlerClass, self.results, self.url = _SearchHandler, results, self.url.removesuffix("/v1")


class _SearchHandler(_Handler):
    def do_GET(self):
        parts = urlsplit(self.path)
        self.server.seen.append((parts.path, fields := dict(parse_qsl(parts.query))))
        query = fields.get("q", "")
        self.send_response(int(query) if query.isdecimal() else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        while query == "slowly" and not self.server.release.wait(0.05):
            self.wfile.write(b" ")
        if query == "hugely":
            self.wfile.write(b" " * 3_000_000)
        self._send("<html>" if query == "nonsense" else {"results": [] if query == "nothing" else self.server.results})
