"""Chats to token ids and targets, on any chat template.

A turn's targets are what the template adds when that turn is appended to its generation prompt, up to the
end-of-turn token. No mask comes from comparing ids or searching for the answer.
"""

import json
import os
import re
import threading
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from jinja2 import TemplateError
from transformers import GenerationConfig, PreTrainedTokenizerBase

from common.errors import first_line, require
from common.example import Branch, Example
from common.flags import SourceFlags
from common.models import vocab
from common.models.source import Source
from data_tools.reading import pairs, shapes
from data_tools.reading.flags import ChatFlags, PromptFlags
from data_tools.reading.rows import Row
from data_tools.reading.shapes import Chat, Message
from data_tools.reading.templates import MARKER, set_template

CHARACTERS_PER_TOKEN = 64  # text beyond this many a token cannot fit, so it is not even tokenized


class Encoder:
    """`notes` counts the rows that were dropped or cut, by reason."""

    source: Source  # from `of`: the model with the template, new tokens and stop tokens that go with this encoder
    prompt_column: str | None = None
    completion_column: str | None = None

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int | None = None, last_turn_only: bool = False
    ) -> None:
        self.tokenizer, self.last_turn_only = tokenizer, last_turn_only
        self.max_length = max_length or 2**24
        self.notes: Counter[str] = Counter()
        self._noting = threading.Lock()
        self._template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self._special = vocab.special_ids(tokenizer)
        self._leading = vocab.leading_ids(tokenizer)
        self._openers = tuple(tokenizer.convert_ids_to_tokens(list(self._special)))

    @classmethod
    def of(cls, cfg: SourceFlags, source: Source | None = None, most: int | None = None) -> Self:
        """For --model, or another `source`, as the flags say. `most` is a further limit on a conversation's tokens."""
        source = replace(source) if source else Source.of(cfg)  # with a tokenizer of its own
        length, last_turn_only = source.context, False
        if isinstance(cfg, ChatFlags | PromptFlags):
            set_template(source, cfg.chat_template)
        if isinstance(cfg, ChatFlags):
            length, last_turn_only = cfg.max_length or source.context, cfg.last_turn_only
            fits = not length or length <= (source.context or length)
            require(fits, f"--max-length is beyond the context, {source.context}")
        encoder = cls(source.tokenizer, min(filter(None, (length, most)), default=None), last_turn_only)
        if isinstance(cfg, ChatFlags):
            encoder.prompt_column, encoder.completion_column = cfg.prompt_column, cfg.completion_column
        source.stop_ids = encoder.stop_ids(source.generation_config)
        encoder.source = source
        return encoder

    def conversation(self, row: Row) -> Chat:
        """A row to fine-tune on, whatever its shape."""
        return shapes.conversation(row, self.prompt_column, self.completion_column)

    def question(self, row: Row) -> Chat:
        """A row to sample from: its conversation without the final answer."""
        return shapes.prompt(row, self.prompt_column)

    def sides(self, row: Row) -> tuple[Chat, Chat]:
        """The chosen and the rejected conversation of a preference row."""
        return pairs.sides_of(row, self.prompt_column)

    def token_bytes(self) -> list[bytes]:
        """The text of each id, which may be part of a character."""
        return vocab.token_bytes(self.tokenizer)

    def note(self, reason: str) -> None:
        with self._noting:  # rows are encoded on several threads
            self.notes[reason] += 1

    def _adapted(self, message: Message, arguments_as_text: bool) -> Message:
        """Templates differ in where they look for reasoning, and some never do."""
        message = dict(message)
        if "reasoning_content" in message and "reasoning_content" not in self._template:
            thought = message.pop("reasoning_content")
            if re.search(r"\.thinking\b|\[.thinking.\]", self._template):
                message["thinking"] = thought
            else:
                message["content"] = f"<think>{thought}</think>{message['content']}"
        if arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        return message

    def _render(self, chat: Chat, count: int, generation_prompt: bool) -> str:
        if not self._template:
            raise chat.row.error("is a chat, but the model has no chat template; add --chat-template chatml or plain")
        for arguments_as_text in (False, True):
            messages = [self._adapted(message, arguments_as_text) for message in chat.messages[:count]]
            try:
                options = {"tools": chat.tools, "add_generation_prompt": generation_prompt, "tokenize": False}
                return str(self.tokenizer.apply_chat_template(messages, **options))
            except (TemplateError, TypeError, ValueError) as error:
                problem = first_line(error)
        raise chat.row.error(f"the chat template refuses this chat: {problem}")

    def _tokenize(self, text: str) -> Any:
        clipped = text[: CHARACTERS_PER_TOKEN * self.max_length]
        return self.tokenizer(
            clipped, add_special_tokens=False, return_offsets_mapping=True, return_attention_mask=False
        )

    @cached_property
    def end_of_turn(self) -> int:
        """The first special token that the template puts after an answer; without one, the end-of-text token."""
        if self._template:
            probe = Chat([{"role": "user", "content": "?"}, {"role": "assistant", "content": "onepan"}])
            after = self._render(probe, 2, False).rpartition("onepan")[2]
            for token in self._tokenize(after)["input_ids"]:
                if token in self._special or MARKER.fullmatch(self.tokenizer.convert_ids_to_tokens(token)):
                    return int(token)
        require(self.tokenizer.eos_token_id is not None, "the tokenizer has no end-of-text token to end an answer with")
        return int(self.tokenizer.eos_token_id)

    def stop_ids(self, generation_config: GenerationConfig | None = None) -> list[int]:
        declared = getattr(generation_config, "eos_token_id", None)
        ids = [self.end_of_turn, self.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        return [n for n in dict.fromkeys(ids) if n is not None]

    def _is_raw(self, chat: Chat) -> bool:
        """Bare strings go without a template if there is none, or if the prompt has been through one already."""
        return chat.text or (
            chat.plain and (not self._template or chat.messages[0]["content"].startswith(self._openers))
        )

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._leading else self._leading + ids

    def prompt(self, chat: Chat, template: bool = True) -> list[int]:
        """The ids to sample from."""
        if template and self._template and not self._is_raw(chat):
            return list(self._tokenize(self._render(chat, len(chat.messages), True))["input_ids"])
        text = "\n\n".join(message["content"] for message in chat.messages)
        return self._with_bos(self._tokenize(text)["input_ids"])

    def whole(self, chat: Chat) -> list[int]:
        """The ids of a finished conversation as its template gives them, never cut."""
        if self._is_raw(chat):
            return self._turn(chat, len(chat.messages) - 1)[0]
        return list(self.tokenizer.encode(self._render(chat, len(chat.messages), False), add_special_tokens=False))

    def _prompt_and_answer(self, chat: Chat, index: int) -> tuple[str, str]:
        """The text that the model is given at inference, and the text that it should add."""
        message, before = chat.messages[index], self._render(chat, index, True)
        prompt, whole = before, self._render(chat, index + 1, False)
        answer = whole[len(before) :]
        if not whole.startswith(before):
            # The template changes the prompt once an answer follows: Mistral's moves the system text, and some open
            # a think block that they leave out later. So take the answer from the shortest chat that has it.
            short = replace(chat, messages=[{"role": "user", "content": "?"}, message], tools=None)
            asked, answered = self._render(short, 1, True), self._render(short, 2, False)
            shared = len(os.path.commonprefix([asked, answered]))  # noqa: RUF071
            prompt, answer = before.removesuffix(asked[shared:]), answered[shared:]
        inline, closed, _ = message["content"].rpartition("</think>")
        thought = (inline.replace("<think>", "", 1) if closed else message.get("reasoning_content", "")).strip()
        if thought and "</think>" not in prompt[-12:] + answer and thought not in answer:  # DeepSeek's drops it
            answer = "<think>\n" * ("<think>" not in prompt[-12:]) + f"{thought}\n</think>\n\n{answer.lstrip()}"
        whole = prompt + answer
        return (before, whole[len(before) :]) if whole.startswith(before) else (prompt, answer)

    def _turn(self, chat: Chat, index: int) -> tuple[list[int], int]:
        """The ids up to the end of one answer, and where that answer starts."""
        raw = self._is_raw(chat)
        if raw:
            prompt, answer = "".join(m["content"] for m in chat.messages[:index]), chat.messages[index]["content"]
        else:
            prompt, answer = self._prompt_and_answer(chat, index)
        whole, shared = prompt + answer, len(prompt)
        for call in chat.messages[index].get("tool_calls", ()):
            if call["function"]["name"] not in answer:
                raise chat.row.error("has tool calls, which this chat template leaves out; try --chat-template chatml")
        encoded = self._tokenize(whole)
        ids, ends = encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
        start = next((n for n, end in enumerate(ends) if end > shared), len(ids))
        if len(whole) > CHARACTERS_PER_TOKEN * self.max_length:
            return ids + [0] * self.max_length * (len(ids) >= self.max_length), start  # cut; so no end token
        if raw:
            eos, full = self.tokenizer.eos_token_id, self._with_bos(ids)
            return full + [eos] * (ids[-1:] != [eos]), start + len(full) - len(ids)
        # A tool call may end with another special token than an answer does.
        stops = [n for n in range(start, len(ids)) if ids[n] == self.end_of_turn]
        if not stops and chat.messages[index].get("tool_calls") and ids[-1] in self._special:
            stops = [len(ids) - 1]
        return (ids[: stops[-1] + 1] if stops else [*ids, self.end_of_turn]), start

    def example(self, chat: Chat) -> Example | None:
        """One branch, unless the template rewrites history; then a new one wherever it does. None if dropped."""
        answers = [
            index
            for index, message in enumerate(chat.messages)
            if message["role"] == "assistant" and index >= max(chat.first_trained, not chat.text)
            if message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"}
        ]
        if answers and not chat.text and not any(m["content"].strip() for m in chat.messages[: answers[-1]]):
            self.note("dropped: empty prompt")
            return None
        branches: list[Branch] = []
        cut = False
        for index in answers[-1:] if self.last_turn_only else answers:
            tokens, start = self._turn(chat, index)
            start, cut = max(1, start), len(tokens) > self.max_length
            if start >= min(self.max_length, len(tokens)):
                break
            ids = np.array(tokens[: self.max_length])
            is_target = np.arange(len(ids)) >= start
            last = branches[-1] if branches else None
            if last and len(last.ids) <= start and np.array_equal(last.ids, ids[: len(last.ids)]):
                is_target[: len(last.ids)] = branches.pop().is_target
            branches.append(Branch(ids, is_target))
        if not branches:
            self.note("dropped: prompt longer than --max-length" if answers else "dropped: no answer")
            return None
        if cut:
            self.note("cut at --max-length")
        return Example(branches)

    def exchange(self, prompt: str, answer: str) -> Example | None:
        """The example of one question and its answer."""
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return self.example(Chat(turns, plain=True))

    def show(self, example: Example, limit: int = 2000) -> str:
        """The example as text, with its targets between double brackets."""
        lines = []
        for ids, is_target in example.branches:
            edges = np.flatnonzero(np.diff(is_target)) + 1
            texts = [self.tokenizer.decode(part.tolist()) for part in np.split(ids, edges)]
            text = "".join(f"[[{text}]]" if n % 2 else text for n, text in enumerate(texts))
            lines.append(text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}")
        return "\n---\n".join(lines)
