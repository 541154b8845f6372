"""An OpenAI-compatible server with slots, a bill, and whatever faults a test gives it."""

import asyncio
import collections
import json
import threading
import time

from aiohttp import web
from services import free_port


def reply(content, finish_reason="stop", **message):
    return {"message": {"content": content, **message}, "finish_reason": finish_reason}


class LanguageModel:
    """Calls beyond its slots wait, or get the status `when_full`."""

    def __init__(self, slots=10_000, when_full=None):
        self.answer = lambda text, tries: text.upper()
        """Gives a text, a `reply`, a status, or "reset". `tries` counts the earlier paid ones."""
        self.seconds = lambda text: 0
        self.tells_usage = True
        self.requests, self.keys, self.paid = [], set(), collections.Counter()
        self.bill = {"calls": 0, "input_tokens": 0, "output_tokens": 0}
        self.served, self.refused, self.waiting = [], 0, 0
        """When each call took its slot, and left it."""
        self._slots, self._when_full = asyncio.Semaphore(slots), when_full
        self._loop, self._port = asyncio.new_event_loop(), free_port()
        self.url = f"http://127.0.0.1:{self._port}/v1"

    @property
    def tokens(self):
        return self.bill["input_tokens"] + self.bill["output_tokens"]

    def __enter__(self):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_post("/v1/chat/completions", self._complete)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        self._loop.run_until_complete(self._runner.setup())
        site = web.TCPSite(self._runner, "127.0.0.1", self._port, backlog=4096)
        self._loop.run_until_complete(site.start())
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _complete(self, request):
        self.requests.append(body := await request.json())
        self.keys.add(request.headers.get("Authorization"))
        content = body["messages"][-1]["content"]
        text = content if isinstance(content, str) else content[-1]["text"]
        if self._when_full and self._slots.locked():
            self.refused += 1
            return web.json_response({"error": {"message": "Full."}}, status=self._when_full)
        self.waiting += 1
        async with self._slots:
            began = time.monotonic()
            await asyncio.sleep(self.seconds(text))
            self.served.append((began, time.monotonic()))
        self.waiting -= 1
        choice = self.answer(text, self.paid[text])
        if choice == "reset":
            request.transport.abort()
            return web.Response()
        if isinstance(choice, int):
            return web.json_response({"error": {"message": "Not now."}}, status=choice)
        choice = reply(choice) if isinstance(choice, str) else choice
        used = [len(text) // 4 + 7, len(choice["message"]["content"] or "") // 4 + 1]
        self.paid[text] += 1
        for name, count in zip(self.bill, [1, *used], strict=True):
            self.bill[name] += count
        usage = {"prompt_tokens": used[0], "completion_tokens": used[1]}
        answer = {"choices": [choice], "usage": usage if self.tells_usage else None}
        return web.Response(text=json.dumps(answer), content_type="application/json")
