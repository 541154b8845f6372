"""A function that calls a service through the openai client."""

import os
from typing import Annotated

from batchmill.tasks import Tuning, task


def connect(base_url: Annotated[str, Tuning]):
    from openai import AsyncOpenAI

    key = os.environ.get("OPENAI_API_KEY", "unused")
    # The client's own retries would go on calling while the job is paused.
    return AsyncOpenAI(base_url=base_url, api_key=key, max_retries=0)


@task(load=connect, queue="cpu")
async def label(
    client, text: str, *, model: str, labels: tuple[str, ...] = ("positive", "negative")
):
    """Ask a language model which of the labels fits each text."""
    instruction = f"Label the text. Answer with just one of: {', '.join(labels)}."
    reply = await client.chat.completions.create(
        model=model,
        messages=[{"role": "system", "content": instruction}, {"role": "user", "content": text}],
        temperature=0,
    )
    answer = reply.choices[0].message.content or ""
    # An odd answer is kept beside a null label. Raising would pay for it again.
    by_spelling = {each.lower(): each for each in labels}
    return {"label": by_spelling.get(answer.strip(" .\n").lower()), "answer": answer}
