"""Converting messages, tool schemas and calls, in their many spellings, to OpenAI's form, which templates take.

Beside the usual keys, an assistant's message may have `loss: False` if it is no target, and `given`, the number of
its first characters that belong to the prompt.
"""

import re
from typing import Any

from data_tools.chat.reasoning import THINK
from data_tools.rows.cells import MEDIA, as_json, decoded, is_typed_text, json_ready, parts_of, text_of
from data_tools.rows.row import Columns, Row, is_blank, key

Message = dict[str, Any]

_CALLERS = ("function_call", "tool_call")  # whose content is the call
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "human": "user"}
_ROLES |= dict.fromkeys(("gpt", "bot", "model", "chatgpt", *_CALLERS), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool")
_CONTENT = ("content", "value", "text", "parts")
_CALLS = ("tool_calls", "function_call")
_REASONING = ("reasoning_content", "think", "thinking", "reasoning", "thought")
# Each key, and the value with which it keeps a turn out of the loss.
_SWITCHES = dict.fromkeys(("loss", "weight", "train", "training", "trainable", "loss_weight", "loss_mask"), False)
_SWITCHES |= {"masked": True}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_PRINTED = re.compile(rf"\s*\[?\s*\{{'(.*')?(role|from)': '({'|'.join(_ROLES)})'", re.DOTALL | re.IGNORECASE)
_KNOWN_KEYS = {"role", "from", "name", "tool_call_id", *_CONTENT, *_CALLS, *_REASONING, *_SWITCHES}


def _without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Drop null values: a table gives each object all the keys in its column, with null for those that it lacks."""
    if isinstance(value, dict):
        return {name: _without_nulls(v, keep) for name, v in value.items() if v is not None or name in keep}
    return [_without_nulls(inner, keep) for inner in value] if isinstance(value, list) else value


def _schema(tool: Any, row: Row) -> dict[str, Any] | None:
    if not isinstance(tool, dict):
        return None
    meant_nulls = () if row.origin == "arrow" else ("default", "const")
    tool = _without_nulls(json_ready(tool, row), meant_nulls)
    if "function" not in tool and "name" in tool and tool.get("type", "function") == "function":
        function = {"parameters" if name == "input_schema" else name: v for name, v in tool.items() if name != "type"}
        tool = {"type": "function", "function": function}
    if "function" in tool:
        function = tool["function"] = decoded(tool["function"])
        if not isinstance(function, dict):
            return None
        if "parameters" in function:
            function["parameters"] = decoded(function["parameters"])
    return tool


def schemas_of(value: Any, row: Row) -> list[Any] | None:
    """Convert a cell to a list of tool schemas, or return None if it holds something else."""
    found = decoded(value)
    schemas = [_schema(decoded(tool), row) for tool in (found if isinstance(found, list) else [found])]
    return None if None in schemas else schemas


def _declared(name: str, tools: list[Any] | None) -> dict[str, Any] | None:
    """Return the parameters of the tool with that name."""
    for function in (tool.get("function") for tool in tools or ()):
        if isinstance(function, dict) and function.get("name") == name and isinstance(function.get("parameters"), dict):
            return function["parameters"].get("properties")
    return None


def _arguments(given: Any, declared: dict[str, Any] | None, row: Row) -> Any:
    if not isinstance(given, dict):
        return decoded(given or {})
    arguments = json_ready(given, row)
    if row.origin == "arrow":
        return _without_nulls(arguments)
    if not isinstance(declared, dict):
        return arguments
    return {name: v for name, v in arguments.items() if v is not None or name in declared}  # JSON made from a table


def _call_of(call: Any, row: Row, tools: list[Any] | None) -> dict[str, Any]:
    call = decoded(call)
    function = decoded(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise row.error("has a tool call without a name")
    outer = {name: value for name, value in call.items() if name != "function"}
    function = outer | {name: value for name, value in function.items() if value is not None}
    names = [name for name in ("arguments", "parameters", "args", "input") if function.get(name) is not None]
    for name in function.keys() - {"name", "id", "type", "index", *names[:1]}:
        if function[name]:
            row.note(f"with an unused key {name[:40]!r} in a tool call")
    arguments = _arguments(function[names[0]] if names else None, _declared(function["name"], tools), row)
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def truth(value: Any) -> bool | None:
    """Parse true or false in any spelling that files use. Return None for any other value."""
    return _TRUTH.get(key(value))


def own_text(message: Message) -> str:
    """Return the message's content without the prefilled start, which belongs to the prompt."""
    return str(message["content"][message.get("given", 0) :])


def _first(given: Columns, names: tuple[str, ...]) -> Any:
    """Return the first non-blank value under these keys, or else the first blank one, or else None."""
    present = [name for name in names if name in given]
    filled = [name for name in present if not is_blank(dict.get(given, name))]
    return given[(filled or present)[0]] if present else None


def _note_unused(given: Columns, row: Row) -> None:
    for name in given.unused():
        row.note(f"with an unused key {name[:40]!r} in a message")


def _take_parts(content: Any, kinds: tuple[str, ...], row: Row) -> tuple[list[Any], Any]:
    """Return the values of the parts of these types, and the content without those parts."""
    parts = parts_of(content)
    taken = [part for part in parts if isinstance(part, dict) and part.get("type") in kinds]
    values = []
    for part in map(Columns, taken):
        part.used.add("type")
        values.append(_first(part, (*_REASONING, *_CONTENT, "summary")))
        _note_unused(part, row)
    return values, [part for part in parts if part not in taken] if taken else content


def _content(content: Any, row: Row) -> str:
    """Return a message's content as text. Any list of objects counts as parts, so unknown kinds are refused."""
    if isinstance(content, list) and not parts_of(content):
        part = next((part for part in content if isinstance(part, dict) and not is_blank(part)), None)
        if part:
            kind = f"of type {part['type']!r}" if part.get("type") else f"with the keys {', '.join(part)}"
            raise row.error(f"has a part {kind}; only text can be trained")
    return text_of(content, row)


def _reasoning(given: Columns, parts: list[Any], row: Row) -> str:
    """Return a message's reasoning without its tags. A key such as `thinking: true` is a switch, and stays unused."""
    names = tuple(name for name in _REASONING if key(dict.get(given, name)) not in ("on", "off", "true", "false"))
    reasoning = "".join(text_of(one, row) for one in [*parts, _first(given, names) or None])
    if reasoning.lstrip().startswith(THINK.opener):
        return reasoning.strip().removeprefix(THINK.opener).removesuffix(THINK.closer).strip()
    return reasoning


def _answer(given: Columns, speaker: str, row: Row, tools: list[Any] | None) -> Message:
    reasoning_parts, content = _take_parts(_first(given, _CONTENT), ("thinking", "reasoning"), row)
    calls, content = _take_parts(content, ("tool_call",), row)
    listed = decoded(_first(given, _CALLS))
    if speaker in _CALLERS and not listed:
        listed, content = decoded(text_of(content, row) if parts_of(content) else content), ""
    if not is_blank(listed):
        calls += listed if isinstance(listed, list) else [listed]
    message: Message = {"role": "assistant", "content": _content(content, row)}
    if calls:
        message["tool_calls"] = [_call_of(call, row, tools) for call in calls]
    if reasoning := _reasoning(given, reasoning_parts, row):
        message["reasoning_content"] = reasoning
    return message


def _result(content: Any, row: Row) -> str:
    """Return a tool's result, which may be any JSON value, as text."""
    is_data = isinstance(content, dict | list) and not is_typed_text(content)
    return as_json(content, row) if is_data else text_of(content, row)


def _is_switched_off(given: Columns, is_answer: bool) -> bool:
    """Return whether a key masks this answer's loss. A weight of 0.5, or training on another role, stays unused."""
    is_off = False
    for name in given.keys() & _SWITCHES.keys():
        value = truth(dict.get(given, name))
        if value == _SWITCHES[name] or (value is not None and is_answer):
            given.used.add(name)
        is_off |= value == _SWITCHES[name]
    return is_off and is_answer


def _message_of(value: Any, row: Row, tools: list[Any] | None = None) -> Message:
    if not isinstance(value, dict):
        raise row.error(f"expected a message with a role and content, found {str(value)[:40]!r}")
    given = Columns({key(name): inner for name, inner in value.items() if inner is not None})
    speaker = key(_first(given, ("role", "from")))
    if speaker not in _ROLES:
        found = f"the role {speaker!r}" if speaker != "none" else f"no role (keys: {', '.join(given)})"
        raise row.error(f"a message has {found}; expected system, user, assistant or tool")
    role = _ROLES[speaker]
    if role != "user" and any(isinstance(p, dict) and p.get("type") == "image" for p in parts_of(given.get("content"))):
        raise row.error(f"has a picture in the {role}'s message; only a user's can hold one")
    if role == "assistant":
        message = _answer(given, speaker, row, tools)
    else:
        read = _result if role == "tool" else _content
        message = {"role": role, "content": read(_first(given, _CONTENT), row)}
    if _is_switched_off(given, role == "assistant"):
        message["loss"] = False
    message |= {name: given[name] for name in ("name", "tool_call_id") if name in given}
    if media := next(filter(MEDIA.fullmatch, given.unused()), None):
        raise row.error(f"a message has {media}; only text can be trained")
    _note_unused(given, row)
    return message


def _speaker(value: dict[str, Any]) -> str:
    return next((key(inner) for name, inner in value.items() if key(name) in ("role", "from") and inner), "")


def messages_of(values: list[Any], row: Row, tools: list[Any] | None = None) -> list[Message]:
    """Convert a list of messages. A tool call with a role of its own joins the assistant's turn before it."""
    messages: list[Message] = []
    for value in values:
        message, last = _message_of(value, row, tools), messages[-1] if messages else {}
        joins = last.get("role") == "assistant" and last.get("loss") == message.get("loss")
        if joins and _speaker(value) in _CALLERS and message.keys() <= {"role", "content", "tool_calls", "loss"}:
            last["tool_calls"] = last.get("tool_calls", []) + message.get("tool_calls", [])
        else:
            messages.append(message)
    return messages


def refuse_printed(value: Any, row: Row) -> None:
    names_a_role = isinstance(value, str) and value.rstrip()[-1:] in ("]", "}") and _PRINTED.match(value)
    if names_a_role and any(f"'{name}': " in value for name in _CONTENT):
        raise row.error("holds messages as Python prints them, which is not JSON; save the table as JSONL or Parquet")


def _is_only_a_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    filled = {key(name): inner for name, inner in value.items() if inner is not None}
    has_number = any(isinstance(filled.get(name), int | float) for name in _CONTENT)
    return not has_number and (filled.keys() <= _KNOWN_KEYS or filled.keys() >= {"role", "content"})


def listed_messages(value: Any, role: str, row: Row) -> list[Any]:
    """Return the messages in a cell, or [] if it holds text or other data. `role` is whose turn the cell would be."""
    refuse_printed(value, row)
    found = decoded(value)
    listed = found if isinstance(found, list) else [found]
    if not listed or not isinstance(listed[0], dict) or not set(map(key, listed[0])) & {*_CONTENT, *_CALLS}:
        return []
    roles = [_ROLES.get(_speaker(message)) for message in listed if isinstance(message, dict)]
    if isinstance(value, str):  # which may be JSON that the model is to read or write
        is_chat = role in roles and roles[0] is not None and all(map(_is_only_a_message, listed))
    else:
        is_chat = any(roles) or {"role", "content"} <= set(map(key, listed[0]))
    return listed if is_chat else []


def turns(value: Any, role: str, row: Row, tools: list[Any] | None = None) -> list[Message]:
    """Read a cell as a list of messages, or its text as one turn of `role`."""
    if listed := listed_messages(value, role, row):
        return messages_of(listed, row, tools)
    return [{"role": role, "content": text_of(value, row)}]
