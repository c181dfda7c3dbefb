"""An HTTP server on the loopback interface, as a mock package index, proxy or model hub."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """Answers from the server's `responses`, and appends each request's path to its `paths`."""

    def do_GET(self):
        self.server.paths.append(self.path)
        body = self.server.responses.get(self.path, b"")
        self.send_response(200 if body else self.server.default_status)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serve_responses(project):
    """Yield a running server, and disable proxies and uv's cache and retries in `project.env`.

    The server answers each path in `responses` with its body, and any other with `default_status`.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.responses, server.paths, server.default_status = {}, [], 404
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        project.env = {
            name: value for name, value in project.env.items() if "proxy" not in name.lower()
        }
        project.env |= {"UV_NO_CACHE": "1", "UV_HTTP_RETRIES": "0"}
        yield server
        server.shutdown()
