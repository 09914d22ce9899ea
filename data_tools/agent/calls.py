"""Parsing a sampled turn into a message and its tool calls."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from data_tools.chat import reasoning
from data_tools.chat.encoder import Encoder
from data_tools.chat.messages import Message
from data_tools.chat.shapes import Chat
from onepan.errors import UserError, first_line, require
from onepan.sampling.options import Sample
from onepan.tree.example import without_pictures

Call = tuple[str, dict[str, Any]]  # a tool's name, and its arguments

_UNREADABLE = (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError)
_PROBE: Call = ("probe", {"text": "7", "number": 7})
_PROPERTIES = {"text": {"type": "string", "description": "a"}, "number": {"type": "integer", "description": "b"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_PROBE_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "c", "parameters": _PARAMETERS}}]
_JSON_TYPES = {type(None): ["null"], bool: ["boolean"], int: ["integer", "number"], float: ["number"]}
_JSON_TYPES |= {list: ["array"], dict: ["object"]}
_MARKER = re.compile(r"<\|[\w-]+\|>")


class Unquoted(str):
    """An argument whose format does not say whether it is a string. The tool's schema decides."""


class Format(NamedTuple):
    start: str  # a pattern for the start of any attempt at a call
    call: str  # one for a whole call, with the groups that `read` takes
    read: Callable[..., list[Call]]


def _body(quoted: str) -> str:
    """Build a regex group that matches up to whatever follows it, but never stops inside a quoted string."""
    return rf"((?>{quoted}|.)*?)"


_STRING = r'"(?:\\.|[^"\\])*+"'
_JSON, _PYTHON = _body(_STRING), _body(_STRING + "|" + _STRING.replace('"', "'"))


def _objects(body: str) -> list[Call]:
    """Parse one JSON object with a name and arguments, or a list of them."""
    found = json.loads(body)
    calls = []
    for one in found if isinstance(found, list) else [found]:
        if not isinstance(one, dict) or "name" not in one:
            raise ValueError("expected an object with a name and arguments")
        arguments: Any = next((one[key] for key in ("arguments", "parameters", "args") if key in one), {})
        calls.append((one["name"], json.loads(arguments) if isinstance(arguments, str) else arguments))
    return calls


def _named_json(name: str, body: str) -> list[Call]:
    return [(name, json.loads(body))]


def _tagged_format(start: str, opening: str, argument: str, closing: str) -> Format:
    """Build a format with arguments between tags. The two groups of `argument` are its name and its value."""
    pattern, without_groups = re.compile(argument, re.DOTALL), re.sub(r"\((?!\?)", "(?:", argument)

    def read(name: str, body: str) -> list[Call]:
        if rest := pattern.sub("", body).strip():
            raise ValueError(f"{rest[:40]!r} is no argument")
        return [(name, {key.strip(): Unquoted(value) for key, value in pattern.findall(body)})]

    return Format(start, opening + _body(without_groups) + closing, read)


def _gemma(name: str, body: str) -> list[Call]:
    """Parse Gemma's arguments: JSON with bare keys, and a special token for the quotation mark."""
    pieces = body.split('<|"|>')
    pieces[::2] = [re.sub(r"([^\s{}\[\],:]+)\s*:", r'"\1":', piece) for piece in pieces[::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return _named_json(name, "".join(pieces))


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def _pythonic(body: str) -> list[Call]:
    """Parse calls in Python syntax. They are never run, so their arguments must be literals."""
    calls = []
    for statement in ast.parse(body.strip()).body:
        value = getattr(statement, "value", None)
        for node in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(node, ast.Call) or node.args or not all(word.arg for word in node.keywords):
                raise ValueError("expected name(argument=value)")
            arguments = {str(word.arg): ast.literal_eval(_JsonWords().visit(word.value)) for word in node.keywords}
            calls.append((ast.unparse(node.func), arguments))
    return calls


_DEEPSEEK = (
    r"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?([\w.-]+)"
    r"(?:<｜tool▁sep｜>|\n```json)" + _JSON + "(?:```)?<｜tool▁call▁end｜>"
)

# Where nothing is escaped, an argument ends at a closing tag that is followed by the next argument or the call's end.
_QWEN = r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>|\Z))"
_GLM = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>|\Z))"
_INVOKE = r'<[^<>/]*parameter name="([^"]+)"[^>]*>(.*?)</[^<>]*parameter>(?=\s*(?:<[^<>]*(?:parameter |invoke>)|\Z))'

FORMATS = {
    "Hermes, Qwen": Format("<tool_call>", f"<tool_call>{_JSON}</tool_call>", _objects),
    "Qwen3-Coder, Qwen3.5, Nemotron": _tagged_format(
        "<tool_call>", r"<tool_call>\s*<function=([^>]+)>", _QWEN, r"</function>\s*</tool_call>"
    ),
    "GLM, Laguna": _tagged_format("<tool_call>", r"<tool_call>\s*([\w.-]+)", _GLM, "</tool_call>"),
    "DeepSeek V4, Muse": _tagged_format(
        r"<[^<>/]*calls>", r'<[^<>/]*invoke name="([^"]+)">', _INVOKE, "</[^<>]*invoke>"
    ),
    "DeepSeek V3": Format("<｜tool▁calls▁begin｜>", _DEEPSEEK, _named_json),
    "Llama 3": Format(  # an answer may be JSON with a name too
        r'(?s)\A\s*(?:<\|python_tag\|>|(?=.*"name"\s*:)(?=.*"(?:parameters|arguments)"\s*:)\{)',
        r"\A\s*(?:<\|python_tag\|>)?(.*)",
        _objects,
    ),
    "Mistral": Format(
        r"\[TOOL_CALLS\]",
        rf"\[TOOL_CALLS\]([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]{_JSON}(?=\[TOOL_CALLS\]|\Z)",
        _named_json,
    ),
    "Mistral 7B, Nemo": Format(r"\[TOOL_CALLS\]", r"\[TOOL_CALLS\](.*)", _objects),
    "gpt-oss": Format(
        r"to=functions\.", rf"to=functions\.([\w.-]+).*?<\|message\|>{_JSON}(?:<\|call\|>|\Z)", _named_json
    ),
    "Gemma 4": Format(
        r"<\|tool_call>", r"<\|tool_call>call:([\w.-]+)" + _body(r'<\|"\|>.*?<\|"\|>') + r"<tool_call\|>", _gemma
    ),
    "LFM2": Format(r"<\|tool_call_start\|>", rf"<\|tool_call_start\|>{_PYTHON}<\|tool_call_end\|>", _pythonic),
    "OLMo 3": Format("<function_calls>", f"<function_calls>{_PYTHON}</function_calls>", _pythonic),
    "Inkling": Format(
        r"<\|content_invoke_tool_json\|>", rf"<\|content_invoke_tool_json\|>{_JSON}(?:<\|end_message\|>|\Z)", _objects
    ),
}


class Reply(NamedTuple):
    message: Message  # without its calls
    calls: list[Call]
    problem: str | None = None  # why a call cannot be read; the message then has the whole text


def with_calls(message: Message, calls: Sequence[Call], first: int = 0) -> Message:
    """Add the calls to the message, with ids of nine letters and digits, which Mistral's templates require."""
    listed = [
        {"id": f"call{n:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls, first)
    ]
    return message | {"tool_calls": listed} if calls else message


def _typed(value: Any, declared: dict[str, Any]) -> Any:
    """Parse an unquoted argument. If the schema allows a string, it stays one unless it spells another allowed type."""
    if not isinstance(value, Unquoted):
        return value
    kinds = str([one.get("type") for one in [declared, *declared.get("anyOf", ())]]) + "null" * ("nullable" in declared)
    for parse in (json.loads, ast.literal_eval):
        with suppress(*_UNREADABLE):
            parsed = parse(value)
            if "string" not in kinds or any(kind in kinds for kind in _JSON_TYPES[type(parsed)]):
                return parsed
    return str(value)


def _checked(call: Call, tools: Sequence[Any]) -> Call:
    name, arguments = call
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("expected a name, and an object with the arguments")
    declared = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools}
    arguments = {key: _typed(value, declared.get(name, {}).get(key, {})) for key, value in arguments.items()}
    json.dumps([name, arguments], ensure_ascii=False).encode()  # a template must be able to write it back
    return name, arguments


def _calls_in(text: str, form: Format, tools: Sequence[Any]) -> list[Call]:
    found = list(re.finditer(form.call, text, re.DOTALL))
    if not found or re.search(form.start, text[found[-1].end() :]):
        raise ValueError("it is incomplete, or not in the expected form")
    return [_checked(call, tools) for match in found for call in form.read(*match.groups())]


class Parser:
    """Parses tool calls. It renders a probe call with the template, and uses the first format that parses it back.

    The tokenizer's own `response_template` is tried last.
    """

    def __init__(self, encoder: Encoder, tools: Sequence[Any]) -> None:
        self._encoder, self._tokenizer, self._tools = encoder, encoder.tokenizer, tools
        require(encoder.renderer.template, "tools need a chat template; train with --chat-template chatml")
        prompt, written = self._written("")
        self._format = self._format_of(prompt, written)
        between = self._written("onepan says")[1].partition("onepan says")[2]
        self._adds_space = between[:1].isspace()  # between a message's text and its calls

    def _written(self, content: str) -> tuple[str, str]:
        answer = with_calls({"role": "assistant", "content": content}, [_PROBE])
        messages = [{"role": "user", "content": "onepan asks"}, answer]
        with suppress(UserError):
            return self._encoder.renderer.turn(Chat(messages, _PROBE_TOOLS), messages)
        return "", ""

    def _format_of(self, prompt: str, written: str) -> Format | None:
        for form in FORMATS.values():
            with suppress(*_UNREADABLE):
                if _calls_in(written.rsplit(self._encoder.end_text, 1)[0], form, _PROBE_TOOLS) == [_PROBE]:
                    return form
        with suppress(AttributeError, *_UNREADABLE):  # it may have no response template
            if self._by_tokenizer(prompt, written, _PROBE_TOOLS).calls == [_PROBE]:
                return None
        problem = "writes tool calls in an unknown form" if "probe" in written else "has no place for tool calls"
        raise UserError(f"the chat template {problem}; train with --chat-template chatml")

    def _by_tokenizer(self, prompt: Any, written: Any, tools: Sequence[Any]) -> Reply:
        parsed: Any = self._tokenizer.parse_response(written, prefix=prompt, tools=list(tools))
        functions = [call["function"] for call in parsed.get("tool_calls") or ()]
        message = {"role": "assistant", "content": parsed.get("content") or ""}
        if reasoning_text := parsed.get("reasoning_content") or parsed.get("thinking"):
            message["reasoning_content"] = reasoning_text
        return Reply(message, [_checked((one["name"], one.get("arguments", {})), tools) for one in functions])

    def _message(self, text: str) -> Message:
        """Build the assistant's message. If the template has no reasoning channel, reasoning stays in the content."""
        reasoning_text, rest = reasoning.split(text)
        if not self._encoder.renderer.has_channel:
            return {"role": "assistant", "content": text}
        message = {"role": "assistant", "content": reasoning.after(rest).lstrip()}
        return message | {"reasoning_content": reasoning_text.strip()} if reasoning_text.strip() else message

    def _by_format(self, text: str, form: Format) -> Reply:
        """Parse a turn in the given format, ignoring any call inside the reasoning."""
        said = reasoning.split(text)[1]
        start = re.search(form.start, said)
        if not start:
            return Reply(self._message(text), [])
        message = self._message(text[: len(text) - len(said) + start.start()])
        if _MARKER.search(message["content"]):  # only the header of the message that holds the call
            message["content"] = ""
        if self._adds_space:
            message["content"] = message["content"].rstrip()
        return Reply(message, _calls_in(said[start.start() :], form, self._tools))

    def read(self, prompt: list[int], sample: Sample) -> Reply:
        text = reasoning.opening(self._tokenizer, prompt) + sample.text(self._tokenizer)
        if not sample.finished:
            return Reply(self._message(text), [])
        try:
            if self._format:
                return self._by_format(text, self._format)
            return self._by_tokenizer(without_pictures(prompt), sample.ids, self._tools)
        except _UNREADABLE as error:
            return Reply(self._message(text), [], f"the call cannot be read: {first_line(error)}")
