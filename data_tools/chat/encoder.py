"""Chats to token ids and targets, on any chat template."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from transformers import GenerationConfig, PreTrainedTokenizerBase

from common.flags import RunFlags, SourceFlags
from common.models.source import Source
from common.stored_run import keeps_old_data_rules, start_date
from common.world import join
from data_tools.chat import shapes, targets
from data_tools.chat.flags import ChatFlags, PromptFlags, TemplateFlags
from data_tools.chat.messages import Message, truth
from data_tools.chat.reasoning import THINK
from data_tools.chat.shapes import Chat
from data_tools.chat.targets import Dropped, Targets, answers_of
from data_tools.chat.templates import MARKER, Renderer, options_of, set_template
from data_tools.chat.tokenizing import Tokens, as_text
from data_tools.rows.row import Row, key
from onepan.errors import require
from onepan.model.edits import is_users
from onepan.tree.example import FIRST_PICTURE, Branch, Example, branch
from onepan.weights import vocab
from onepan.weights.loading import ships_with_tower

_READERS = ("data_tools.rows.", "data_tools.chat.", "data_tools.sets.")


class Encoder:
    """Turns chats into token ids and targets. `notes` counts the rows that were dropped or cut, by reason."""

    source: Source  # from `of`: the model with the template, new tokens and stop tokens that go with this encoder
    prompt_column: str | None = None
    completion_column: str | None = None
    tools: list[dict[str, Any]] | None = None  # schemas for every prompt, in place of a row's own
    special_tokens = False  # whether markers in a message are read as those tokens
    old_rules = False  # whether it is for a stored run, which cut long answers and refused fewer rows
    max_image_size: int | None = None
    last_prompt = ""  # the text before the latest chat's first answer, by which rows are held out

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int | None = None, last_turn_only: bool = False
    ) -> None:
        self.tokenizer, self.last_turn_only = tokenizer, last_turn_only
        self.max_length = max_length or 2**24
        self.notes: Counter[str] = Counter()
        self._cfg: object = None
        self.renderer = Renderer(tokenizer)
        self._tokens = Tokens(tokenizer, self.renderer.template)
        self._leading = vocab.leading_ids(tokenizer)

    @classmethod
    def of(cls, cfg: SourceFlags, source: Source | None = None, most: int | None = None) -> Self:
        """Build the encoder for --model or `source` from the flags. `most` further limits a conversation's tokens."""
        source = replace(source) if source else Source.of(cfg)  # with a tokenizer of its own
        length, last_turn_only = source.context, False
        if isinstance(cfg, ChatFlags | PromptFlags):
            set_template(source, cfg.chat_template)
        if isinstance(cfg, ChatFlags):
            length, last_turn_only = cfg.max_length or source.context, cfg.last_turn_only
            fits = not length or length <= (source.context or length)
            require(fits, f"--max-length is beyond the context, {source.context}")
        encoder = cls(source.tokenizer, min(filter(None, (length, most)), default=None), last_turn_only)
        encoder.follow(cfg)
        encoder.renderer.date = join().on_main(lambda: encoder.renderer.date)
        encoder.old_rules = isinstance(cfg, RunFlags) and join().on_main(lambda: keeps_old_data_rules(cfg))
        if isinstance(cfg, ChatFlags):
            encoder.prompt_column, encoder.completion_column = cfg.prompt_column, cfg.completion_column
        source.stop_ids = encoder.stop_ids(source.generation_config)
        encoder.source = source
        return encoder

    def follow(self, cfg: object) -> None:
        """Take the template's options from the flags, and its date from the run."""
        self._cfg = cfg
        if isinstance(cfg, TemplateFlags):
            self.renderer.options, self.special_tokens = options_of(cfg.chat_template_kwargs), cfg.special_tokens
            self.max_image_size = cfg.max_image_size
        if isinstance(cfg, RunFlags):
            self.renderer.date = start_date(Path(cfg.out))

    @property
    def takes_pictures(self) -> bool:
        return hasattr(self, "source") and isinstance(self._cfg, TemplateFlags) and ships_with_tower(self.source.config)

    def pictures(self) -> Any:
        """Return the reader of pictures. From the first call on, the model loads ready for them."""
        from data_tools.chat.pictures import Pictures

        self.renderer.pictures = self.renderer.pictures or Pictures(self.source, self._cfg, self.max_image_size)
        return self.renderer.pictures

    def give_rows_to(self, used: Iterable[np.ndarray]) -> None:
        """Give the model embedding rows for tokens that only the tokenizer has, if the data uses any."""
        if hasattr(self, "source") and len(self.tokenizer) > self.source.vocab_size + len(self.source.new_tokens):
            highest = max(int(ids[ids < FIRST_PICTURE].max()) for ids in used)
            self.source.add_rows_for(max(self.source.stop_ids[0], highest))

    @property
    def is_edited(self) -> bool:
        """Whether a recipe has subclassed or patched the encoder or its readers, with code that may use anything."""
        has_own_method = any(callable(getattr(Encoder, name, None)) for name in vars(self))
        modules = [module for name, module in list(sys.modules.items()) if name.startswith(_READERS)]
        members = [member for module in modules for member in vars(module).values()]
        classes = [member for member in members if isinstance(member, type)]
        members += [x for one in classes for name, x in vars(one).items() if one is Encoder or name[:2] != "__"]
        return type(self) is not Encoder or has_own_method or any(map(is_users, members))

    def settings(self) -> dict[str, Any]:
        """Return everything that the ids depend on, apart from the row and the code."""
        derived = ("notes", "renderer", "source", "tokenizer", "end_of_turn", "end_text", "_tokens", "last_prompt")
        own = {name: value for name, value in vars(self).items() if name not in (*derived, "_cfg")}
        tokenizer = self.tokenizer
        date = self.renderer.date if "strftime_now" in str(tokenizer.chat_template) else None
        described = self._tokens.description(), tokenizer.chat_template, tokenizer.special_tokens_map
        return own | {"tokenizer": described, "options": self.renderer.options, "date": date}

    def conversation(self, row: Row) -> Chat:
        """Read a row of any shape as a chat to fine-tune on."""
        return shapes.conversation(row, self.prompt_column, self.completion_column)

    def question(self, row: Row) -> Chat:
        """Read a row as a chat to sample from: its conversation without the final answer."""
        return shapes.prompt(row, self.prompt_column)

    def sides(self, row: Row) -> tuple[Chat, Chat]:
        """Read a preference row as its chosen and its rejected conversation."""
        return shapes.sides_of(row, self.prompt_column)

    def accepts(self, row: Row) -> bool:
        """Decide whether to train on a row's example. Call this after the recipe has read the columns it wants."""
        if not (self.prompt_column or self.old_rules):
            shapes.require_whole(row)
        name = shapes.unread_verdict(row)
        if not name or (name == "label" and self.completion_column and not self.old_rules) or truth(row.value[name]):
            return True
        is_ktos = row.value.keys() & {"completion", *shapes.CHAT_COLUMNS}
        spells_label = key(row.peek("completion")).rstrip(".") in ("no", "false", "0", "negative")
        if name == "label" and (spells_label or not is_ktos) and not self.old_rules:
            advice = "remove such rows, or train on them all by naming --completion-column"
            raise row.error(f"has a false label, which may mark a bad answer or a class; {advice}")
        self.note("dropped: labelled false")
        return False

    def note(self, reason: str) -> None:
        self.notes[reason] += 1

    @contextmanager
    def _counting(self, chat: Chat, template: bool = True) -> Iterator[Chat]:
        """Attach the pictures, set `last_prompt`, and count the notes about a recipe's own chat, which has no row."""
        if chat.pictures:
            if not self.takes_pictures:
                raise chat.row.error("has a picture, and the model has no vision tower")
            chat = self.pictures().attached(chat)
            if not template or not self.renderer.template or self._is_raw(chat):
                raise chat.row.error("has a picture, which needs the chat template")
        elif self.renderer.pictures:
            self.renderer.pictures.require_none(chat.row)
        words = (word for one in shapes.opening(chat) for word in [*one["content"].split(), *one.get("images", ())])
        self.last_prompt = " ".join(map(str, words))
        if chat.row.notes is not None:
            yield chat
            return
        remarks: set[str] = set()
        yield replace(chat, row=chat.row._replace(notes=remarks))
        self.notes.update(remarks)

    @cached_property
    def end_of_turn(self) -> int:
        """The first special token that the template puts after an answer; without one, the end-of-text token."""
        if self.renderer.template:
            midway = self._tokens.ids(self.renderer.after_reasoning())  # a model must not stop after its reasoning
            for token in self._tokens.ids(self.renderer.after_answer()):
                text = self.tokenizer.convert_ids_to_tokens(token)
                if token not in midway and (text in self._tokens.special or MARKER.fullmatch(text)):
                    return token
        require(self.tokenizer.eos_token_id is not None, "the tokenizer has no end-of-text token to end an answer with")
        return int(self.tokenizer.eos_token_id)

    @cached_property
    def end_text(self) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(self.end_of_turn))

    def stop_ids(self, generation_config: GenerationConfig | None = None) -> list[int]:
        declared = getattr(generation_config, "eos_token_id", None)
        ids = [self.end_of_turn, self.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        return [n for n in dict.fromkeys(ids) if n is not None]

    # From a chat to text.

    def _is_templated(self, chat: Chat) -> bool:
        """Return whether a bare string has already been through a template, judging by its first token."""
        if not (chat.plain or chat.text):
            return False
        content = chat.messages[0]["content"]
        first = self._tokens.any_marker.match(content)
        if not first or chat.text or not self.renderer.template:
            return bool(first)
        opens_turn = first[0] in self.renderer.template and first[0] != self.end_text
        has_more = self._tokens.any_marker.search(content, first.end())  # as a fill-in-the-middle prompt has
        return bool(opens_turn or first[0] == self.tokenizer.bos_token or has_more)

    def _is_raw(self, chat: Chat) -> bool:
        return chat.text or (chat.plain and not self.renderer.template) or self._is_templated(chat)

    def _with_mentions_escaped(self, message: Message, row: Row) -> Message:
        """Escape any </think> that an answer only mentions, since templates cut an answer at every one."""
        if message["role"] != "assistant" or "given" in message:
            return message
        opener, closer = THINK
        start, found, rest = message["content"].partition(closer)
        is_opened = start.lstrip().startswith(opener)
        if not found:
            if is_opened:
                row.note(f"with a {opener} that is never closed")
            return message
        if not is_opened and (opener in start or "reasoning_content" in message):
            found = as_text(closer)
        elif not is_opened:
            row.note(f"with a {closer} but no {opener}, which is read as the end of reasoning")
        return message | {"content": start + found + rest.replace(closer, as_text(closer))}

    def _escaped(self, chat: Chat) -> Chat:
        if self.special_tokens or self._is_templated(chat):
            return chat
        if self.renderer.has_channel and not self._is_raw(chat):
            chat = replace(chat, messages=[self._with_mentions_escaped(one, chat.row) for one in chat.messages])
        messages, tools = self._tokens.escaped([chat.messages, chat.tools])
        if messages == chat.messages and tools == chat.tools:
            return chat
        chat.row.note("with a special token in the text, which stays text (see --special-tokens)")
        for old, new in zip(chat.messages, messages):
            if "given" in old:
                new["given"] = len(self._tokens.escaped(old["content"][: old["given"]]))
        return replace(chat, messages=messages, tools=tools)

    def _switched(self, chat: Chat) -> Chat:
        """Turn the template's reasoning on if the chat has some to train, unless the user has set that option."""
        switch = self.renderer.thinking_switch
        if not switch or switch in self.renderer.options or switch in chat.options:
            return chat
        trained = chat.messages[chat.first_trained :] + chat.other_side[chat.first_trained :]
        if not any(message["role"] == "assistant" and self.renderer.split_reasoning(message)[0] for message in trained):
            return chat
        chat.row.note(f"with reasoning, for which the chat template gets {switch}=true")
        return replace(chat, options=chat.options | {switch: True})

    # From text to ids.

    def _ids(self, chat: Chat, text: str) -> list[int]:
        ids = self._tokens.after("", text, self.max_length)
        return self.pictures().marked(chat, ids).tolist() if chat.pictures else ids

    def _raw_prompt(self, text: str) -> list[int]:
        return self._with_bos(self._tokens.after("", text, self.max_length))

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._leading else self._leading + ids

    def _raw(self, chat: Chat) -> Branch:
        """Encode the chat without a template, as bare strings followed by the end-of-text token."""
        *asked, last = chat.messages
        unended = last | {"content": last["content"].removesuffix(self.tokenizer.eos_token or "")}
        *asked, last = self._escaped(replace(chat, messages=[*asked, unended])).messages
        if chat.tools or chat.options or self.renderer.options or last.keys() & {"tool_calls", "reasoning_content"}:
            chat.row.note("with tools, reasoning or options that are left out, since no template is applied")
        prompt = "".join(message["content"] for message in asked)
        answer_ids = [*self._tokens.after(prompt, last["content"], self.max_length), self.tokenizer.eos_token_id]
        if not prompt:
            return branch(self._with_bos(answer_ids))
        prompt_ids = self._raw_prompt(prompt)
        return branch(prompt_ids + answer_ids, len(prompt_ids))

    def prompt(self, chat: Chat, template: bool = True) -> list[int]:
        """Encode the prompt to sample from. The ids of a prompt that is longer than `max_length` may end early."""
        with self._counting(chat, template) as chat:
            is_raw = not template or not self.renderer.template or self._is_raw(chat)
            if self.tools and is_raw:
                raise chat.row.error("gets no chat template, which tools need; give plain text or messages")
            chat = self._escaped(replace(chat, tools=self.tools) if self.tools else chat)
            if is_raw:
                return self._raw_prompt("\n\n".join(message["content"] for message in chat.messages))
            text = self.renderer.prompt(chat, chat.messages)
            targets.check_prompt(chat, chat.messages, text, self.renderer)
        return self._ids(chat, text)

    def next_prompt(self, chat: Chat, so_far: list[int]) -> list[int]:
        """Encode a later turn's prompt. It starts with the ids `so_far`, unless the template rewrites their text."""
        with self._counting(chat) as chat:
            chat = self._escaped(replace(chat, tools=self.tools or chat.tools))
            text = self.renderer.prompt(chat, chat.messages)
        tokens = self.pictures().unmarked(so_far) if chat.pictures else so_far
        said = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        if text.startswith(said):
            return so_far + self._tokens.after(said, text[len(said) :], self.max_length)
        return self._ids(chat, text)

    def whole(self, chat: Chat) -> list[int]:
        """Encode a finished chat, without the padding that a classifier skips. Past `max_length`, it may be cut."""
        with self._counting(chat) as chat:
            if self._is_raw(chat):
                ids = list(self._raw(chat).ids.tolist())
            else:
                chat = self._escaped(chat)
                text = self.renderer.text(chat, chat.messages, False)
                targets.check_prompt(chat, chat.messages, text, self.renderer)
                targets.check_reasoning(chat, self.renderer.split_reasoning(chat.messages[-1])[0], text)
                ids = self._ids(chat, text)
        while len(ids) > 1 and ids[-1] == self.tokenizer.pad_token_id:
            ids.pop()
        return ids

    def _branches(self, chat: Chat) -> list[Branch]:
        if chat.tokens:
            if not chat.tokens.is_target.any():
                raise Dropped("no answer")
            if not 0 <= chat.tokens.ids.min() <= chat.tokens.ids.max() < len(self.tokenizer):
                raise chat.row.error(f"has input_ids outside this tokenizer's {len(self.tokenizer):,}")
            return [chat.tokens]
        answers = answers_of(chat)
        if self._is_raw(chat):
            return [self._raw(chat)]
        chat = self._switched(self._escaped(chat))
        targets = Targets(self.renderer, self._tokens, self.end_text, self.max_length)
        branches = targets.branches(chat, answers[-1:] if self.last_turn_only else answers)
        return [b._replace(ids=self.pictures().marked(chat, b.ids)) for b in branches] if chat.pictures else branches

    def example(self, chat: Chat) -> Example | None:
        """Encode a chat as an example. Return None if the chat is dropped, and count the reason in `notes`."""
        try:
            with self._counting(chat) as chat:
                branches = self._branches(chat)
        except Dropped as reason:
            self.note(f"dropped: {reason}")
            return None
        is_long = any(len(ids) > self.max_length for ids, _ in branches)
        fitting = []
        for ids, is_target in branches:
            end = self.max_length
            if len(ids) > end and not (chat.text or self.old_rules):  # only the answers that fit whole
                end = np.flatnonzero(~is_target[: end + 1])[-1]
            if len(targets := np.flatnonzero(is_target[:end])):
                fitting.append(Branch(ids[: targets[-1] + 1], is_target[: targets[-1] + 1]))
        if not fitting or (is_long and chat.other_side and not self.old_rules):
            self.note("dropped: longer than --max-length")
            return None
        if is_long:
            self.note("cut at --max-length" if chat.text or self.old_rules else "without the turns past --max-length")
        return Example(fitting)

    def exchange(self, prompt: str, answer: str) -> Example | None:
        """Encode one question and its answer as an example."""
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return self.example(Chat(turns, plain=True))

    def show(self, example: Example, limit: int = 2000) -> str:
        """Decode the example, with its targets between double brackets."""
        lines, decode = [], self.renderer.pictures.shown if self.renderer.pictures else self.tokenizer.decode
        for ids, is_target in example.branches:
            edges = np.flatnonzero(np.diff(is_target)) + 1
            texts = [decode(part.tolist()) for part in np.split(ids, edges)]
            text = "".join(f"[[{text}]]" if n % 2 else text for n, text in enumerate(texts))
            lines.append(text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}")
        return "\n---\n".join(lines)
