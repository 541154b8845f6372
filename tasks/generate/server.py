"""A model behind an OpenAI-compatible server."""

import asyncio
import atexit
import contextlib
import os
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import orjson

from ...common.secrets import redact
from .. import HaltIfCommon, JobError
from ..contract.usage import PaidCall, Tokens
from .asking import Question, Reply

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=1800)
_OK, _BAD_GATEWAY = 200, 502
_ABOUT_THE_ROW = (400, 413, 422)
_ABOUT_THE_ADDRESS = (*range(300, 400), 404, 405)
_ENDINGS: dict[Any, Any] = dict.fromkeys(["stop", "eos", "eos_token", "end_turn", None], "whole")
_ENDINGS |= {"length": "cut off", "max_tokens": "cut off", "content_filter": "refused"}


class ServerError(Exception):
    """The worker tells from `status` and `headers` whether to wait."""

    def __init__(self, status: int, headers: Mapping[str, str], text: str) -> None:
        super().__init__(f"HTTP {status}: {redact(text)[:500]}")
        self.status, self.headers, self.text = status, headers, text


class Server:
    def __init__(self, base_url: str, model: str) -> None:
        parts = urlsplit(base_url)
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        self._url = parts._replace(path=f"{path}/chat/completions").geturl()
        self._model, self._limit_name = model, "max_tokens"
        self._headers = {"Content-Type": "application/json"}
        if (key := os.environ.get("OPENAI_API_KEY", "").strip()) and not parts.username:
            self._headers["Authorization"] = f"Bearer {key}"
        # aiohttp would look this up on a thread, for each call.
        is_direct = urllib.request.proxy_bypass(parts.hostname or "")
        self._proxy = None if is_direct else urllib.request.getproxies().get(parts.scheme)
        self._session: aiohttp.ClientSession | None = None

    async def ask(self, question: Question, call: PaidCall, /) -> Reply:
        limit_name = self._limit_name
        status, headers, text = await self._post(self._body(question), call)
        if status == _OK:
            return _reply_in(text, question, call)
        call.is_sent = False
        error = ServerError(status, headers, text)
        if status in _ABOUT_THE_ROW and limit_name == "max_tokens" and "max_completion_t" in text:
            self._limit_name = "max_completion_tokens"  # OpenAI's newer models take no other.
            return await self.ask(question, call)
        if status in _ABOUT_THE_ADDRESS:
            raise JobError(
                f"{self._url} answers {error}. Check --model, and --base-url, which mostly ends "
                "in /v1."
            )
        if status in _ABOUT_THE_ROW and "credit balance" not in text:
            advice = "Check --model, --answer, --max-tokens and the sampling options"
            raise HaltIfCommon(f"the server rejects it with {error}", advice)
        raise error

    def _body(self, question: Question) -> bytes:
        body = {"model": self._model, "messages": question.messages, **question.sampling}
        body[self._limit_name] = question.max_tokens
        if question.schema:
            form = {"name": "answer", "schema": question.schema[0], "strict": question.schema[1]}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        return orjson.dumps(body)

    async def _post(self, body: bytes, call: PaidCall) -> tuple[int, Mapping[str, str], str]:
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0)
            self._session = aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT)
            atexit.register(_close, self._session, asyncio.get_running_loop())
        call.is_sent = True
        try:
            async with self._session.post(
                self._url,
                data=body,
                headers=self._headers,
                proxy=self._proxy,
                allow_redirects=False,
            ) as response:
                return response.status, response.headers, await response.text("utf-8", "replace")
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            call.is_sent = False
            raise


def _close(session: aiohttp.ClientSession, loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.suppress(TimeoutError):
        asyncio.run_coroutine_threadsafe(session.close(), loop).result(1)


def _reply_in(text: str, question: Question, call: PaidCall) -> Reply:
    try:
        body = dict(orjson.loads(text))
    except (ValueError, TypeError):
        body = {}
    if body.get("error") and not body.get("choices"):  # A router whose provider has failed.
        call.is_sent = False
        raise ServerError(_BAD_GATEWAY, {}, text)
    call.is_answered, call.used = True, _usage_in(body)
    try:
        choice = body["choices"][0]
        content, refusal = choice["message"].get("content") or "", choice["message"].get("refusal")
        reason = choice.get("finish_reason")
    except (LookupError, TypeError, AttributeError):
        return Reply(text, "broken off")
    if refusal:
        return Reply(str(refusal), "refused")
    if not isinstance(content, str):
        return Reply(text, "broken off")
    if reason is None and call.used and call.used.output >= question.max_tokens:
        return Reply(content, "cut off")
    return Reply(content, _ENDINGS.get(reason, "broken off"))


def _usage_in(body: dict[str, Any]) -> Tokens | None:
    usage = body["usage"] if isinstance(body.get("usage"), dict) else {}
    counts: list[Any] = [usage.get("prompt_tokens"), usage.get("completion_tokens")]
    if not (all(type(count) is int for count in counts) and any(counts)):
        return None
    total = usage.get("total_tokens")  # Some servers count the tokens of reasoning only there.
    return Tokens(counts[0], max(counts[1], total - counts[0] if type(total) is int else 0))
