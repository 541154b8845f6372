"""A transformers model in the worker, with its chat template and its way of sampling."""

import asyncio
import functools
import json
import secrets
from pathlib import Path
from typing import Any

import jinja2
import llguidance
import llguidance.hf
import numpy as np
import torch
import transformers

from ...storage.digests import digest_value
from .. import HaltIfCommon, InputError, JobError, thread_count, torch_device
from ..contract.introspection import as_list
from ..contract.usage import PaidCall, Tokens
from ..models.loading import load_tokenizer, load_whole_model
from .asking import Question, Reply
from .decoding import Answer, Decoder

# Models are trained on JSON that is spaced like this. With free spacing, small ones never end.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_USUAL_TOP_K = 50  # transformers' own, for a model that names none.


class Resident:
    def __init__(self, folder: Path, wanted_device: str) -> None:
        self._tokenizer = load_tokenizer(folder)
        if not self._tokenizer.chat_template:
            raise InputError(f"{folder} has no chat template. Name an instruction-tuned model.")
        device = torch_device(wanted_device)
        torch.set_num_threads(thread_count())
        dtype = torch.float32 if device == "cpu" else "auto"
        model = load_whole_model("AutoModelForCausalLM", folder, dtype=dtype).to(device).eval()
        self._defaults, config = model.generation_config, model.config.get_text_config()
        self._context = getattr(config, "max_position_embeddings", None) or 1 << 30
        self._vocabulary = max(config.vocab_size, len(self._tokenizer))
        self._stop_tokens = as_list(self._defaults.eos_token_id or self._tokenizer.eos_token_id)
        self._decoder = Decoder(model, set(self._stop_tokens))
        self._matchers: dict[str, llguidance.LLMatcher] = {}

    async def ask(self, question: Question, call: PaidCall, /) -> Reply:
        prompt = self._tokens_of(question)
        if len(prompt) >= self._context:
            cause = f"its prompt has {len(prompt):,} tokens, and the model takes {self._context:,}"
            raise HaltIfCommon(cause, "Shorten the prompts, or name another --model")
        chooser = _Chooser(question, prompt, self._defaults, self._matcher_for(question))
        longest = min(len(prompt) + question.max_tokens, self._context)
        answer = Answer(prompt.copy(), longest, None if chooser.is_plain else chooser.choose)
        call.is_sent = True
        self._decoder.begin(answer)
        is_whole = await asyncio.wrap_future(answer.is_whole)
        own = answer.tokens[len(prompt) :]
        call.is_answered, call.used = True, Tokens(len(prompt), len(own))
        text = self._tokenizer.decode(
            [token for token in own if token not in self._stop_tokens],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        is_whole = is_whole or chooser.has_ended
        return Reply(text, "whole" if is_whole else "cut off", not chooser.is_random)

    def _tokens_of(self, question: Question) -> list[int]:
        try:
            return self._tokenizer.apply_chat_template(
                question.messages,
                add_generation_prompt=True,
                return_dict=False,
                **question.sampling.get("chat_template_kwargs", {}),
            )
        except jinja2.TemplateError as error:
            raise JobError(f"The model's chat template refuses the messages: {error}") from error

    @functools.cached_property
    def _guiding_tokenizer(self) -> llguidance.LLTokenizer:
        return llguidance.hf.from_tokenizer(self._tokenizer, self._vocabulary, self._stop_tokens)

    def _matcher_for(self, question: Question) -> llguidance.LLMatcher | None:
        if not question.schema:
            return None
        if (schema := json.dumps(question.schema[0])) not in self._matchers:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=_SPACING)
            matcher = llguidance.LLMatcher(self._guiding_tokenizer, grammar, log_level=0)
            if matcher.is_error():
                cause = matcher.get_error().partition("\n")[0]
                raise JobError(
                    f"A resident model cannot be held to --answer: {cause}. Simplify it."
                )
            self._matchers[schema] = matcher
        return self._matchers[schema].deep_copy()


class _Chooser:
    """Picks the tokens of one answer. What the question leaves open is as the model declares."""

    def __init__(
        self,
        question: Question,
        prompt: list[int],
        defaults: Any,
        matcher: llguidance.LLMatcher | None,
    ) -> None:
        def setting(name: str, usual: float) -> Any:
            declared = getattr(defaults, name, None)
            return question.sampling.get(name, usual if declared is None else declared)

        is_asked = question.must_vary or question.sampling.keys() & {"temperature", "top_p"}
        self.is_random = bool(is_asked or defaults.do_sample) and setting("temperature", 1) > 0
        self._matcher, self._steps = matcher, []
        if (penalty := setting("repetition_penalty", 1)) != 1:
            self._steps.append(transformers.RepetitionPenaltyLogitsProcessor(float(penalty)))
        if self.is_random:
            self._steps.append(
                transformers.TemperatureLogitsWarper(float(setting("temperature", 1)))
            )
            if (top_k := setting("top_k", _USUAL_TOP_K)) > 0:
                self._steps.append(transformers.TopKLogitsWarper(top_k))
            if (top_p := setting("top_p", 1)) < 1:
                self._steps.append(transformers.TopPLogitsWarper(top_p))
        # With the prompt, so that the rows of one seed do not all draw the same numbers.
        seed = digest_value([question.sampling.get("seed", secrets.randbits(63)), prompt])
        self._random = torch.Generator().manual_seed(int(seed[:15], 16))
        self.is_plain = not (self._steps or matcher)

    @property
    def has_ended(self) -> bool:
        return bool(self._matcher and self._matcher.is_stopped() and not self._matcher.is_error())

    def choose(self, tokens: list[int], logits: torch.Tensor) -> int | None:
        if self._matcher:
            if self._matcher.is_stopped():
                return None
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
            logits = logits.masked_fill(torch.from_numpy(allowed == 0), -torch.inf)
        scores: Any = logits[None]
        for step in self._steps:
            scores = step(torch.tensor([tokens]), scores)
        if self.is_random:
            token = int(torch.multinomial(scores.softmax(-1), 1, generator=self._random))
        else:
            token = int(scores.argmax())
        if self._matcher:
            self._matcher.consume_token(token)
        return token
