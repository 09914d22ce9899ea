"""The ways in which models write a call to a tool."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

Call = tuple[str, dict[str, Any]]  # a tool's name, and its arguments


class Unquoted(str):
    """An argument whose format does not say if it is text. The tool's schema does."""


class Format(NamedTuple):
    start: str  # a pattern for the start of any attempt at a call
    call: str  # one for a whole call, with the groups that `read` takes
    read: Callable[..., list[Call]]


def _objects(body: str) -> list[Call]:
    """One JSON object with a name and arguments, or a list of them."""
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


def _tagged(argument: str) -> Callable[[str, str], list[Call]]:
    """For arguments that each stand between tags, as this pattern's two groups."""
    pattern = re.compile(argument, re.DOTALL)

    def read(name: str, body: str) -> list[Call]:
        if rest := pattern.sub("", body).strip():
            raise ValueError(f"{rest[:40]!r} is no argument")
        return [(name, {key.strip(): Unquoted(value) for key, value in pattern.findall(body)})]

    return read


def _gemma(name: str, body: str) -> list[Call]:
    """JSON with bare keys, and a token of its own for the quotation mark."""
    pieces = body.split('<|"|>')
    pieces[::2] = [re.sub(r"([^\s{}\[\],:]+)\s*:", r'"\1":', piece) for piece in pieces[::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return _named_json(name, "".join(pieces))


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def _pythonic(body: str) -> list[Call]:
    """Calls as Python spells them. They are parsed and never run, so arguments must be literals."""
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
    r"(?:<｜tool▁sep｜>|\n```json)(.*?)(?:```)?<｜tool▁call▁end｜>"
)

FORMATS = {
    "Hermes, Qwen": Format("<tool_call>", r"<tool_call>(.*?)</tool_call>", _objects),
    "Qwen3-Coder, Qwen3.5, Nemotron": Format(
        "<tool_call>",
        r"<tool_call>\s*<function=([^>]+)>(.*?)</function>\s*</tool_call>",
        _tagged(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"),
    ),
    "GLM, Laguna": Format(
        "<tool_call>",
        r"<tool_call>\s*([\w.-]+)(.*?)</tool_call>",
        _tagged(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    ),
    "DeepSeek V4, Muse": Format(
        r"<[^<>/]*calls>",
        r'<[^<>/]*invoke name="([^"]+)">(.*?)</[^<>]*invoke>',
        _tagged(r'<[^<>/]*parameter name="([^"]+)"[^>]*>(.*?)</[^<>]*parameter>'),
    ),
    "DeepSeek V3": Format("<｜tool▁calls▁begin｜>", _DEEPSEEK, _named_json),
    "Llama 3": Format(r'\A\s*(?:<\|python_tag\|>|\{\s*"(?:name|type)")', r"\A\s*(?:<\|python_tag\|>)?(.*)", _objects),
    "Mistral": Format(
        r"\[TOOL_CALLS\]",
        r"\[TOOL_CALLS\]([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*?)(?=\[TOOL_CALLS\]|\Z)",
        _named_json,
    ),
    "Mistral 7B, Nemo": Format(r"\[TOOL_CALLS\]", r"\[TOOL_CALLS\](.*)", _objects),
    "gpt-oss": Format(r"to=functions\.", r"to=functions\.([\w.-]+).*?<\|message\|>(.*?)(?:<\|call\|>|\Z)", _named_json),
    "Gemma 4": Format(r"<\|tool_call>", r"<\|tool_call>call:([\w.-]+)(\{.*?\})<tool_call\|>", _gemma),
    "LFM2": Format(r"<\|tool_call_start\|>", r"<\|tool_call_start\|>(.*?)<\|tool_call_end\|>", _pythonic),
    "OLMo 3": Format("<function_calls>", r"<function_calls>(.*?)</function_calls>", _pythonic),
    "Inkling": Format(
        r"<\|content_invoke_tool_json\|>", r"<\|content_invoke_tool_json\|>(.*?)(?:<\|end_message\|>|\Z)", _objects
    ),
}
