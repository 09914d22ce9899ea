"""Chat templates: giving a tokenizer one, and rendering a chat under any.

A turn is rendered as the prompt that the model gets at inference, and the answer that it should add.
"""

import datetime
import inspect
import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from jinja2 import Template, TemplateError
from transformers import PreTrainedTokenizerBase

from common.models.source import Source
from data_tools.chat.messages import Message
from data_tools.chat.reasoning import CHANNELS, THINK
from data_tools.chat.shapes import Chat
from data_tools.rows.cells import decoded
from data_tools.rows.text_files import open_text
from onepan.errors import first_line, require
from onepan.internals import compile_chat_template
from onepan.weights import vocab

_QUESTION: Message = {"role": "user", "content": "onepan asks"}
_ANSWER: Message = {"role": "assistant", "content": "onepan answers"}
_PROBE = Chat([_QUESTION, _ANSWER])
_CUT = "\ufdd1"  # marks the end of a prefill while the template renders it
_BLOCKS = {"<think>": "<think>\n{}\n</think>\n\n", "<|channel>thought": "<|channel>thought\n{}\n<channel|>"}
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_OWN_KEYS = ("loss", "given", "images")
_RESERVED = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters} - {"documents"}


def template_of(header: str, ending: str, opening: str) -> str:
    """Build a chat template with tool calls from a message's header and ending, and the text that opens an answer."""
    return (
        "{% if tools %}{% set messages = [{'role': 'system', 'content': 'Tools: ' ~ (tools | tojson)}] + messages %}"
        "{% endif %}{% for m in messages %}" + header + "{{ m.content }}{% for call in m.tool_calls or [] %}"
        "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}" + ending + "{% endfor %}"
        "{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


TEMPLATES = {
    "chatml": template_of("<|im_start|>{{ m.role }}\n", "<|im_end|>\n", "<|im_start|>assistant\n"),
    "plain": template_of("{{ m.role | capitalize }}:\n", "{{ eos_token }}\n", "Assistant:\n"),
}
MARKER = re.compile(r"<\|[\w-]+\|>|<(?:start|end)_of_turn>")


def options_of(text: str | None) -> dict[str, Any]:
    """Parse --chat-template-kwargs."""
    options = decoded(text) if text else {}
    require(isinstance(options, dict), """--chat-template-kwargs takes a JSON object: '{"enable_thinking": false}'""")
    return dict(options)


def set_template(source: Source, choice: str | None) -> None:
    """Apply --chat-template (chatml, plain, none, a Jinja file or a model to borrow from), adding missing markers."""
    if choice is None:
        return
    tokenizer = source.tokenizer
    if choice == "none":
        tokenizer.chat_template = None
        return
    if choice in TEMPLATES:
        template = "{{ bos_token }}" * len(vocab.leading_ids(tokenizer)) + TEMPLATES[choice]
    elif Path(choice).is_file():
        with open_text(Path(choice)) as file:
            template = file.read(2**20)
    else:
        lender = Source(choice, source.trust_remote_code, source.cache_dir, flag="--chat-template").tokenizer
        require(lender.chat_template, f"--chat-template {choice} has no chat template")
        template = lender.get_chat_template()
    tokenizer.chat_template = template
    source.new_tokens = sorted(set(MARKER.findall(template)) - set(tokenizer.get_vocab()))
    tokenizer.add_tokens(source.new_tokens, special_tokens=True)


@cache
def _dated(template: str, date: datetime.date) -> str:
    """Put this date into the template wherever it asks for today's."""
    return _CLOCK.sub(lambda call: json.dumps(date.strftime(call[2]), ensure_ascii=False), template)


@cache
def _compiled(template: str) -> Template:
    compiled: Template = compile_chat_template(template)
    compiled.globals = dict(compiled.globals)  # every render copies them, and a ChainMap is slow to copy
    return compiled


def _is_simple(message: Message) -> bool:
    return message.keys() == {"role", "content"} and isinstance(message["content"], str)


def ahead_of(content: str, answer: str) -> str:
    """Return the part of a rendered answer before its content, where any reasoning would be."""
    start, found, _ = answer.rpartition(content.strip()) if content.strip() else ("", "", "")
    return start if found else answer


class Renderer:
    """Renders chats with a template, which gets `options` with every chat and takes `date` for today."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.template: str = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self.options: dict[str, Any] = {}
        self.date = datetime.date.today()
        self.pictures: Any = None  # the Pictures of pictures.py, once a row has had one
        self.channel = next((c for c in CHANNELS if c.opener in self.template or c.closer in self.template), None)
        self._reasoning_key = None
        if "reasoning_content" in self.template:
            self._reasoning_key = "reasoning_content"
        elif re.search(r"\.thinking\b|\[.thinking.\]|get\(.thinking.\)", self.template):
            self._reasoning_key = "thinking"
        self.has_channel = bool(self.channel or self._reasoning_key)

    # What this template wants of a message. Templates do not say, so each is tried on a short chat.

    def _apply(self, messages: list[Message], **options: Any) -> str:
        template = _dated(self.tokenizer.get_chat_template(tools=options.get("tools")), self.date)
        if options.get("tools") is None and messages and all(map(_is_simple, messages)):
            # apply_chat_template would spend twice the time of rendering on tidying up these messages.
            defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
            return _compiled(template).render(self.tokenizer.special_tokens_map | defaults | options, messages=messages)
        return str(self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))

    def _tried(self, messages: list[Message], **options: Any) -> str:
        with suppress(TemplateError, TypeError, ValueError):
            return self._apply(messages, **options)
        return ""

    @cached_property
    def _wants_parts(self) -> bool:
        as_parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in _PROBE.messages]
        return "onepan asks" not in self._tried(_PROBE.messages) and "onepan asks" in self._tried(as_parts)

    @cached_property
    def _prints_arguments(self) -> bool:
        """Whether the template expects a call's arguments as JSON text, and would print a dict as Python does."""
        call = {"id": "onepan123", "type": "function", "function": {"name": "f", "arguments": {"onepan": 1}}}
        return "{'onepan': 1}" in self._tried([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])

    @cached_property
    def _takes_inline_reasoning(self) -> bool:
        """Whether <think> may stay in a message's text: the template has no place of its own for it, or finds it."""
        if not self._reasoning_key:
            return self.channel in (None, THINK)
        text = self._tried([_QUESTION, _ANSWER | {"content": "<think>onepan thinks</think>onepan answers"}])
        return self.channel == THINK and text.rpartition("onepan asks")[2].count(THINK.closer) == 1

    @cached_property
    def thinking_switch(self) -> str | None:
        """The option that turns reasoning on, in a template that has it off by default."""
        usual = self._tried([_QUESTION], add_generation_prompt=True)
        for name in ("enable_thinking", "thinking"):
            if self._tried([_QUESTION], add_generation_prompt=True, **{name: True}) not in ("", usual):
                return name
        return None

    def split_reasoning(self, message: Message) -> tuple[str, str]:
        """Return a message's reasoning, whether inline or under its own key, and its content without it."""
        stated, content = message.get("reasoning_content", ""), message["content"]
        for channel in dict.fromkeys(filter(None, (self.channel, THINK))):
            inline, closer, rest = content.partition(channel.closer)
            is_opened = inline.lstrip().startswith(channel.opener)
            if closer and (is_opened or self.has_channel):  # R1 leaves the opener to the prompt
                inline = inline.lstrip().removeprefix(channel.opener).strip()
                return "\n\n".join(dict.fromkeys(filter(None, (stated.strip(), inline)))), rest.lstrip()
        return stated.strip(), content

    def _with_reasoning_in_place(self, message: Message) -> Message:
        if not self._takes_inline_reasoning:
            reasoning, content = self.split_reasoning(message)
            if content != message["content"]:
                message |= {"content": content, "reasoning_content": reasoning}
        reasoning = message.pop("reasoning_content", "")
        if reasoning and not self._reasoning_key and self._takes_inline_reasoning:
            message["content"] = f"{THINK.opener}{reasoning}{THINK.closer}{message['content']}"
        elif reasoning:
            message[self._reasoning_key or "reasoning_content"] = reasoning
        return message

    def _adapted(self, message: Message, arguments_as_text: bool) -> Message:
        has_pictures = "images" in message
        message = {name: value for name, value in message.items() if name not in _OWN_KEYS}
        if message["role"] == "assistant":
            message = self._with_reasoning_in_place(message)
        if "tool_calls" in message and (arguments_as_text or self._prints_arguments):
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        if has_pictures:
            message["content"] = self.pictures.parts(message["content"])
        elif self._wants_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def text(self, chat: Chat, messages: list[Message], generation_prompt: bool) -> str:
        """Render these messages with the chat's tools and options."""
        if not self.template:
            raise chat.row.error("is a chat, but the model has no chat template; add --chat-template chatml or plain")
        options = self.options | chat.options
        if reserved := _RESERVED & options.keys():
            raise chat.row.error(f"{min(reserved)} cannot be set through the chat template's kwargs")
        options |= {"tools": chat.tools, "add_generation_prompt": generation_prompt}
        for arguments_as_text in (False, True):
            try:
                text = self._apply([self._adapted(message, arguments_as_text) for message in messages], **options)
                return self.pictures.expanded(chat, messages, text) if chat.pictures else text
            except (TemplateError, TypeError, ValueError) as error:
                problem = first_line(error)
        raise chat.row.error(f"the chat template refuses this chat: {problem}")

    def after_answer(self) -> str:
        """Return the text that the template puts after an answer."""
        return self.text(_PROBE, _PROBE.messages, False).rpartition(_ANSWER["content"])[2]

    def after_reasoning(self) -> str:
        """Return the text that the template puts between reasoning and its answer."""
        text = self._tried([_QUESTION, self._adapted(_ANSWER | {"reasoning_content": "onepan thinks"}, False)])
        return text.partition("onepan thinks")[2].partition(_ANSWER["content"])[0]

    # A prompt and its answer.

    def _added(self, chat: Chat, messages: list[Message], prompt: str) -> str:
        """Return the text that the template adds to the prompt for the last message."""
        whole = self.text(chat, messages, False)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template changes the prompt once an answer follows: Mistral's moves the system text, and some open
        # a think block that they leave out later. So take the answer from the shortest chat that has it.
        short = replace(chat, tools=None)
        asked = self.text(short, [_QUESTION], True).partition(_QUESTION["content"])[2]
        answered = self.text(short, [_QUESTION, messages[-1]], False).partition(_QUESTION["content"])[2]
        shared = os.path.commonprefix([asked, answered])  # noqa: RUF071
        split_marker = re.search(r"[<\[][^<>\[\]\s]*$", shared)  # the two texts may diverge inside a marker
        return answered[split_marker.start() if split_marker else len(shared) :]

    def _turn(self, chat: Chat, messages: list[Message]) -> tuple[str, str]:
        """Render a turn. Restore reasoning that the template drops, and close a block that its prompt leaves open."""
        prompt = self.text(chat, messages[:-1], True)
        if not self.channel:
            return prompt, self._added(chat, messages, prompt)
        opener, closer = self.channel
        reasoning, content = self.split_reasoning(messages[-1])
        if prompt[-64:].rstrip().endswith(closer):  # reasoning is switched off
            reasoning = ""
            messages = [*messages[:-1], messages[-1] | {"content": content, "reasoning_content": ""}]
        answer = self._added(chat, messages, prompt)
        is_open = prompt[-64:].rstrip().endswith(opener)
        never_closed = is_open and closer not in answer and not content.lstrip().startswith(opener)
        if never_closed or reasoning not in ahead_of(content, answer):
            rest = answer.partition(closer)[2] if closer in answer else answer
            answer = _BLOCKS.get(opener, opener + "{}" + closer).format(reasoning) + rest.lstrip()
        if is_open and answer.lstrip().startswith(opener):
            answer = answer.lstrip().removeprefix(opener).removeprefix(prompt.rpartition(opener)[2])
        return prompt, answer

    def turn(self, chat: Chat, messages: list[Message]) -> tuple[str, str]:
        """Render the model's prompt for the last of these messages, and the text that the model should add."""
        last = messages[-1]
        if not last.get("given"):
            return self._turn(chat, messages)
        prefill, rest = last["content"][: last["given"]], last["content"][last["given"] :]
        prompt = self.prompt(chat, [*messages[:-1], last | {"content": prefill}])
        _, answer = self._turn(chat, [*messages[:-1], last | {"content": prefill + _CUT + rest}])
        return prompt, answer.partition(_CUT)[2]

    def prompt(self, chat: Chat, messages: list[Message]) -> str:
        """Render the text to sample from. If the last message is the assistant's, the model continues it."""
        if not messages or messages[-1]["role"] != "assistant":
            return self.text(chat, messages, True)
        prefill = messages[-1]["content"] + _CUT
        if prefill.lstrip().startswith(THINK.opener) and THINK.closer not in prefill:
            prefill += THINK.closer  # or the template would not know it for reasoning
        prompt, answer = self._turn(chat, [*messages[:-1], messages[-1] | {"content": prefill}])
        if _CUT not in answer:
            raise chat.row.error("the chat template leaves out the prefilled start of the answer")
        return prompt + answer.partition(_CUT)[0]


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
