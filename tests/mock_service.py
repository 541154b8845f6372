"""A paid service on this machine, which speaks the OpenAI chat protocol and can say "later"."""

import collections
import json
import math
import threading
import time

from mock_server import MockHandler, MockServer


class Service(MockServer):
    """It answers `allowed` calls in each `window` of seconds, and refuses the others."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(_Handler, "/v1")
        self.allowed, self.window, self.status = math.inf, 1.0, 429
        self.answer = str.upper
        self.error_type = None
        self.trouble = lambda text: None
        """The status with which a call is refused, or "reset" to hang up on it."""
        self.paid = collections.Counter()
        self.arrivals, self.refused = [], 0
        self._lock = threading.Lock()
        self._window_end, self._used = 0.0, 0

    def admit(self, text):
        """The seconds that the caller has to wait, or None if the call is paid for."""
        with self._lock:
            self.arrivals.append(now := time.monotonic())
            if now >= self._window_end:
                self._window_end, self._used = now + self.window, 0
            if self._used >= self.allowed:
                self.refused += 1
                return self._window_end - now
            self._used += 1
            self.paid[text] += 1
            return None


class _Handler(MockHandler):
    def do_POST(self):
        service = self.server
        assert isinstance(service, Service)
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = request["messages"][-1]["content"]
        if trouble := service.trouble(text):
            service.refused += 1
            if trouble != "reset":
                self._send(trouble, {"error": {"message": "CUDA error: out of memory"}}, {})
        elif (wait := service.admit(text)) is not None:
            error = {"message": "Not now.", "type": service.error_type}
            self._send(service.status, {"error": error}, {"Retry-After": f"{wait + 0.01:.2f}"})
        elif text == "bad":
            self._send(400, {"error": {"message": "No such thing."}}, {})
        else:
            message = {"role": "assistant", "content": service.answer(text)}
            self._send(200, {"choices": [{"index": 0, "message": message}]}, {})

    def _send(self, status, body, headers):
        headers |= {"Content-Type": "application/json"}
        self.reply(status, json.dumps(body).encode(), headers)
