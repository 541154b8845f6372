"""What passes between the task and a model, wherever that runs."""

from typing import Any, Literal, NamedTuple, Protocol

from ..contract.usage import PaidCall


class Question(NamedTuple):
    messages: list[dict[str, Any]]
    schema: tuple[dict[str, Any], bool] | None
    """With whether it requires all its fields."""
    max_tokens: int
    sampling: dict[str, Any]
    """The options that were given, by their names in OpenAI's protocol."""
    must_vary: bool


class Reply(NamedTuple):
    text: str
    ending: Literal["whole", "cut off", "refused", "broken off"]
    would_repeat: bool = False
    """Whether asking again would give the very same."""


class LanguageModel(Protocol):
    async def ask(self, question: Question, call: PaidCall, /) -> Reply:
        """Notes in `call` what it has cost."""
        ...
