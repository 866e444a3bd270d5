"""An OpenAI-compatible server on the loopback address, and a Sokoban player for it."""

import collections
import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MOVES = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}


def solve(chat):
    """The first two moves of a shortest solution, found from the board as it is drawn."""
    rows = re.findall(r"(?m)^#[#_OX√PS]+#$", chat[-1]["content"])
    cells = {(r, c): x for r, row in enumerate(rows) for c, x in enumerate(row)}
    player, box, target = (
        next(at for at, x in cells.items() if x in kinds) for kinds in ("PS", "X√", "OS√")
    )
    queue, seen, path = collections.deque([(player, box, [])]), set(), []
    while queue and box != target:
        (row, column), box, path = queue.popleft()
        for name, (down, right) in MOVES.items():
            to = row + down, column + right
            pushed = (to[0] + down, to[1] + right) if to == box else box
            if "#" not in (cells[to], cells.get(pushed, "#")) and (to, pushed) not in seen:
                seen.add((to, pushed))
                queue.append((to, pushed, [*path, name]))
    return f"<think>By search.</think><answer>{' || '.join(path[:2] or ['Up'])}</answer>"


def completion(message, reason="stop"):
    message = {"role": "assistant", "content": message} if isinstance(message, str) else message
    usage = {"prompt_tokens": 100, "completion_tokens": 7}
    return 200, {"choices": [{"message": message, "finish_reason": reason}], "usage": usage}


def solver(request, number):
    return completion(solve(request["messages"]))


@contextlib.contextmanager
def serving(answer):
    """`answer(request, number)` gives a status and a body. The server has `url` and `requests`."""
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            with lock:
                server.requests.append(request | {"key": self.headers["authorization"]})
                number, server.open = len(server.requests), server.open + 1
                server.most_open = max(server.most_open, server.open)
            status, body = answer(request, number)
            with lock:
                server.open -= 1
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("content-type", "application/json")
                self.send_header("retry-after-ms", "1")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}/v1", []
        server.open = server.most_open = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
