"""From the rows that people have to one shape: a list of messages, or a plain prompt and completion."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from data_tools.reading.rows import Row, is_blank, key

Message = dict[str, Any]

CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat", "dialog")
PROMPT_COLUMNS = ("instruction", "problem", "prompt", "question", "query", "input")
ANSWER_COLUMNS = ("completion", "output", "response", "solution", "answer", "target")
COLUMNS = (*CHAT_COLUMNS, *PROMPT_COLUMNS, *ANSWER_COLUMNS, "system", "text", "chosen", "rejected")
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "human": "user"}
_ROLES |= dict.fromkeys(("gpt", "bot", "model", "chatgpt", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    first_trained: int = 0  # assistant turns before this one belong to the prompt
    plain: bool = False  # a prompt and a completion that were bare strings, and can do without a template
    listed: bool = False  # the row had messages, not text
    text: bool = False  # one text with no speakers, all of which is trained
    row: Row = field(default=Row("the prompt", None), compare=False)


def decoded(value: Any) -> Any:
    """A table's cell often holds its list or object as JSON text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def text_of(value: Any, row: Row) -> str:
    """A string, a number, nothing, or a list of text parts."""
    if isinstance(value, list):
        if len(value) > 1 and not any(isinstance(part, dict) for part in value):
            raise row.error(f"expected text, found a list of {len(value)} values, starting with {str(value[0])[:40]!r}")
        return "".join(text_of(part, row) for part in value)
    if isinstance(value, dict):
        if value.get("type", "text") not in ("text", "input_text", "output_text"):
            raise row.error(f"has a part of type {value['type']!r}; only text can be trained")
        if "text" not in value:
            raise row.error(f"expected text, found an object with the keys {', '.join(value)}")
        return text_of(value["text"], row)
    return (
        ""
        if value is None or value != value
        else row.check_text(value)
        if isinstance(value, str)
        else json.dumps(value)
    )


def _tool_call(call: Any, row: Row) -> dict[str, Any]:
    function = decoded(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise row.error("has a tool call without a name")
    arguments = decoded(function.get("arguments") or {})
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(value: Any, row: Row) -> Message:
    given = {key(k): v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
    speaker = key(given.get("role", given.get("from")))
    if speaker not in _ROLES:
        found = f"the role {speaker!r}" if speaker != "none" else f"no role (keys: {', '.join(given)})"
        raise row.error(f"a message has {found}; expected system, user, assistant or tool")
    message: Message = {"role": _ROLES[speaker], "content": text_of(given.get("content", given.get("value")), row)}
    calls = given.get("tool_calls") or given.get("function_call")
    if speaker == "function_call":
        calls, message["content"] = message["content"], ""
    if calls := decoded(calls):
        message["tool_calls"] = [_tool_call(call, row) for call in (calls if isinstance(calls, list) else [calls])]
    if thought := given.get("reasoning_content") or given.get("think") or given.get("thinking"):
        message["reasoning_content"] = text_of(thought, row)
    return message | {name: given[name] for name in ("name", "tool_call_id") if name in given}


def _is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    names = set(map(key, first)) if isinstance(first, dict) else set()
    return bool(names & {"role", "from"} and names & {"content", "value", "tool_calls"})


def turns(value: Any, role: str, row: Row) -> list[Message]:
    """Messages as they are, or text as one turn of `role`."""
    if _is_messages(found := decoded(value)):
        return [_message(message, row) for message in (found if isinstance(found, list) else [found])]
    return [{"role": role, "content": text_of(value, row)}]


def _column(row: Row, names: tuple[str, ...], chosen: str | None = None) -> str | None:
    if chosen and key(chosen) not in row.value:
        raise row.error(f"has no column {chosen!r}; found {', '.join(row.value)}")
    present = [key(chosen)] if chosen else [name for name in names if name in row.value]
    return next((name for name in present if not is_blank(row.value[name])), present[0] if present else None)


def unknown(row: Row, expected: str) -> Exception:
    found = ", ".join(row.value) if isinstance(row.value, dict) else f"a {type(row.value).__name__}"
    return row.error(f"expected {expected}; found {found}")


def _history(row: Row) -> list[Message]:
    """Earlier turns, as messages or as [question, answer] pairs."""
    history = decoded(row.value.get("history"))
    if not isinstance(history, list) or not history:
        return []
    if _is_messages(history):
        return turns(history, "user", row)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise row.error("history must hold messages, or [question, answer] pairs")
    return [turns(text, role, row)[0] for pair in history for role, text in zip(("user", "assistant"), pair)]


def context_of(row: Row, prompt_column: str | None) -> Chat | None:
    """The row's conversation column or its prompt, after any system text and history."""
    value = row.value
    name = None if prompt_column else _column(row, CHAT_COLUMNS)
    if name and (not is_blank(value[name]) or not _column(row, PROMPT_COLUMNS)):
        listed = decoded(value[name]) or []
        if not isinstance(listed, list):
            raise row.error(f"{name} is not a list of messages")
        chat = Chat([_message(message, row) for message in listed], listed=True, row=row)
    elif name := _column(row, PROMPT_COLUMNS, prompt_column):
        messages = turns(value[name], "user", row)
        listed = _is_messages(decoded(value[name]))
        # What else belongs to the question: Alpaca's input, a passage, or the question under an instruction.
        for other in () if listed or prompt_column else ("context", "input", *["question"] * (name == "instruction")):
            if not is_blank(value.get(other)) and (extra := text_of(value[other], row)) != messages[0]["content"]:
                messages[0]["content"] += "\n\n" + extra
        earlier = _history(row)
        plain = name in ("prompt", key(prompt_column)) and not listed and not earlier
        chat = Chat(earlier + messages, None, 0 if earlier else len(messages), plain, listed, row=row)
    else:
        return None
    system = value.get("system") or value.get("system_prompt")
    if not is_blank(system) and chat.messages and chat.messages[0]["role"] != "system":
        chat.messages.insert(0, {"role": "system", "content": text_of(system, row)})
        chat.first_trained, chat.plain = chat.first_trained + 1, False
    chat.tools = decoded(value.get("tools")) or None
    return chat


def conversation(row: Row, prompt_column: str | None = None, completion_column: str | None = None) -> Chat:
    """A row to fine-tune on."""
    if isinstance(row.value, list):
        return Chat([_message(message, row) for message in row.value], listed=True, row=row)
    if isinstance(row.value, str):
        return Chat(turns(row.value, "assistant", row), text=True, row=row)
    if isinstance(row.value, dict):
        chat = context_of(row, prompt_column)
        whole = not prompt_column and any(not is_blank(row.value.get(name)) for name in CHAT_COLUMNS)
        answer = _column(row, ANSWER_COLUMNS, completion_column)
        if chat and answer and (completion_column or not whole):
            chat.messages += turns(row.value[answer], "assistant", row)
            return chat
        if chat and (whole or not chat.messages):
            return chat
        if "text" in row.value:
            return Chat([{"role": "assistant", "content": text_of(row.value["text"], row)}], text=True, row=row)
    shapes = "messages, conversations, instruction/output, prompt/completion, question/answer or text"
    raise unknown(row, f"{shapes} (or name columns with --prompt-column and --completion-column)")


def prompt(row: Row, prompt_column: str | None = None) -> Chat:
    """A row to sample from. A conversation's final answer is left out."""
    if isinstance(row.value, str):
        return Chat(turns(row.value, "user", row), plain=True, row=row)
    chat = conversation(row) if isinstance(row.value, list) else None
    chat = context_of(row, prompt_column) if isinstance(row.value, dict) else chat
    if chat is None:
        raise unknown(row, f"one of {', '.join(PROMPT_COLUMNS)} or messages (or name it with --prompt-column)")
    while chat.messages and chat.messages[-1]["role"] == "assistant":
        chat.messages.pop()
    if all(is_blank(message["content"]) for message in chat.messages):
        raise row.error("the prompt is empty")
    return chat
