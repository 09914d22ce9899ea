"""Converting rows of many shapes to one: a list of messages, or a plain prompt and completion.

Probing a row uses `row.peek`, and `row.value[name]` is kept for what goes into the chat: the rest is named as unused.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from data_tools.chat.messages import Message, listed_messages, messages_of, refuse_printed, truth, turns
from data_tools.chat.tokenized import branch_of
from data_tools.chat.tools import schemas_of
from data_tools.rows.cells import MEDIA, decoded, holds_media, pictures_of, text_of
from data_tools.rows.row import Columns, Row, is_blank, key
from onepan.tree.example import Branch

CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat", "dialog")
PROMPT_COLUMNS = ("instruction", "problem", "prompt", "question", "query", "input")
ANSWER_COLUMNS = ("completion", "output", "response", "solution", "answer", "target")
COLUMNS = (*CHAT_COLUMNS, *PROMPT_COLUMNS, *ANSWER_COLUMNS, "system", "text", "chosen", "rejected")
# Remarks on a row that would be trained as something else than it says.
_ESSENTIAL = re.compile(
    r"with an unused (column '((answer_)?(choice|option)(s|_?[a-e\d])?|passages?|body|article|paragraph|endings|[a-d])'"
    r"|key '(loss_)?weight' in a message)"
)


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    first_trained: int = 0  # assistant turns before this one belong to the prompt
    plain: bool = False  # a prompt and a completion that were bare strings, and can do without a template
    listed: bool = False  # the row had messages, not text
    text: bool = False  # one text with no speakers, all of which is trained
    row: Row = field(default=Row("the prompt", None), compare=False)
    options: dict[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking
    other_side: list[Message] = field(default_factory=list, compare=False)  # of a pair, which gets the same prompt
    tokens: Branch | None = None  # the row had ids in place of text
    pictures: list[Any] = field(default_factory=list, compare=False)  # the row's cells, which pictures.py reads


def columns_with(*named: str | None) -> list[str]:
    """Return the usual column names, and those that flags name."""
    return [*COLUMNS, *(key(part) for name in filter(None, named) for part in (name, *name.split(",")))]


def opening(chat: Chat) -> list[Message]:
    """Return the messages before the first answer: an assistant's turn after a user's that is not in the prompt."""
    roles = [message["role"] for message in chat.messages]
    start = max(chat.first_trained, roles.index("user") if "user" in roles else 0)
    return chat.messages[: [*roles, "assistant"].index("assistant", min(start, len(roles)))]


def require_whole(row: Row) -> None:
    """Refuse a row that has been read without a part of its question, or without a message's weight."""
    for remark in filter(_ESSENTIAL.fullmatch, sorted(row.remarks())):
        advice = "name the prompt's columns, as in --prompt-column question,choices"
        if "weight" in remark:
            advice = "a turn's weight must be 0 or 1, or --prompt-column messages trains such turns in full"
        raise row.error(f"would be read {remark}; {advice}")


def _filled(row: Row, names: tuple[str, ...]) -> str | None:
    for name in filter(row.value.__contains__, names):
        if not is_blank(row.peek(name)):
            return name
    return None


def _column(row: Row, names: tuple[str, ...], chosen: str | None = None) -> str | None:
    if chosen and key(chosen) not in row.value:
        raise row.error(f"has no column {chosen!r}; found {', '.join(row.value)}")
    if chosen:
        return key(chosen)
    return _filled(row, names) or next(filter(row.value.__contains__, names), None)


def unknown(row: Row, expected: str) -> Exception:
    found = ", ".join(row.value) if isinstance(row.value, dict) else f"a {type(row.value).__name__}"
    return row.error(f"expected {expected}; found {found}")


def _pictures(row: Row) -> list[Any]:
    """Return the row's pictures, and refuse other media. Beside pictures, a column such as image_url is just unused."""
    pictures = pictures_of(row)
    for name in filter(MEDIA.fullmatch, row.value):
        if holds_media(row, name) and not (pictures and re.search("image|img", name)):
            raise row.error(f"has the column {name!r}; only text can be trained, and pictures in `image` or `images`")
    return pictures


def _tools(row: Row) -> list[Any] | None:
    name = _filled(row, ("tools", "functions"))
    if name and schemas_of(row.peek(name), row) is not None:
        return schemas_of(row.value[name], row) or None
    return None


def _options(row: Row) -> dict[str, Any]:
    if is_blank(row.peek("chat_template_kwargs")):
        return {}
    options = decoded(row.value["chat_template_kwargs"])
    if not isinstance(options, dict):
        raise row.error('chat_template_kwargs must be a JSON object, such as {"enable_thinking": false}')
    return {name: value for name, value in options.items() if value is not None}


def empty_chat(row: Row) -> Chat:
    """Make a chat with the row's tools and template options, and no messages yet."""
    return Chat([], _tools(row), row=row, options=_options(row), pictures=_pictures(row))


def add_system(chat: Chat) -> None:
    """Prepend the row's system column, unless the chat opens with a system turn of its own."""
    row = chat.row
    name = _filled(row, ("system", "system_prompt"))
    if name and chat.messages and chat.messages[0]["role"] != "system":
        chat.messages.insert(0, {"role": "system", "content": text_of(row.value[name], row)})
        chat.first_trained, chat.plain = chat.first_trained + 1, False


def _history(chat: Chat) -> list[Message]:
    """Read the row's earlier turns, given as messages or as [question, answer] pairs."""
    row = chat.row
    if listed_messages(row.peek("history"), "user", row):
        return turns(row.value["history"], "user", row, chat.tools)
    if not isinstance(decoded(row.peek("history")), list):
        return []
    history = decoded(row.value["history"])
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise row.error("history must hold messages, or [question, answer] pairs")
    return [turns(text, role, row)[0] for pair in history for role, text in zip(("user", "assistant"), pair)]


def _lines(row: Row, name: str) -> str:
    """Return a cell as text. A list, such as the choices of a question, gets a line for each item."""
    cell = row.value[name]
    if isinstance(cell, dict):  # {"A": "red"}, or ARC's {"label": ["A"], "text": ["red"]}
        pairs = zip(cell["label"], cell["text"]) if cell.keys() == {"label", "text"} else cell.items()
        cell = [f"{label}. {text_of(text, row)}" for label, text in pairs]
    return "\n".join(text_of(item, row) for item in (cell if isinstance(cell, list) else [cell]))


def _named(row: Row, prompt_column: str) -> list[str]:
    """Return the columns that --prompt-column names: one, or several separated by commas."""
    names = [prompt_column] if key(prompt_column) in row.value else prompt_column.split(",")
    return [str(_column(row, (), name)) for name in names]


def _question(chat: Chat, name: str, prompt_column: str | None) -> None:
    row, is_named = chat.row, bool(prompt_column)
    others = _named(row, prompt_column)[1:] if prompt_column else []
    chat.listed = bool(listed_messages(row.peek(name), "user", row))
    messages = turns(_lines(row, name) if others else row.value[name], "user", row, chat.tools)
    if not (is_named or chat.listed):  # Alpaca's input, a context, or the question under an instruction
        others = ["context", "input", *["question"] * (name == "instruction")]
    for other in others:
        if other != name and not is_blank(row.peek(other)):
            extra = _lines(row, other) if is_named else text_of(row.value[other], row)
            messages[0]["content"] += "\n\n" + extra if extra != messages[0]["content"] else ""
    earlier = _history(chat)
    chat.messages = earlier + messages
    chat.first_trained = 0 if earlier else len(messages)
    chat.plain = (is_named or name == "prompt") and not chat.listed and not earlier


def _context_column(row: Row, prompt_column: str | None) -> str | None:
    if prompt_column:
        return _named(row, prompt_column)[0]
    return _filled(row, CHAT_COLUMNS) or _column(row, PROMPT_COLUMNS) or _column(row, CHAT_COLUMNS)


def context_of(row: Row, prompt_column: str | None) -> Chat | None:
    """Read the row's conversation or prompt column, after any system text and history."""
    name = _context_column(row, prompt_column)
    if name is None:
        return None
    chat = empty_chat(row)
    if name in CHAT_COLUMNS and not prompt_column:
        refuse_printed(row.value[name], row)
        listed = decoded(row.value[name])
        if not isinstance(listed, list) and not is_blank(listed):
            raise row.error(f"{name} is not a list of messages")
        chat.messages, chat.listed = messages_of(listed if isinstance(listed, list) else [], row, chat.tools), True
    else:
        _question(chat, name, prompt_column)
    add_system(chat)
    return chat


def without_answer(chat: Chat, prompt_column: str | None, answers: list[str]) -> Chat:
    """Drop a conversation's final assistant turn, which is an answer. Keep a prompt's, which is a prefill.

    `answers` are those that the row has in other columns.
    """
    messages = list(chat.messages)
    is_conversation = _context_column(chat.row, prompt_column) in CHAT_COLUMNS or not isinstance(chat.row.value, dict)
    while messages and messages[-1]["role"] == "assistant":
        is_call = "tool_calls" in messages[-1]
        is_copy = not is_call and messages[-1]["content"].strip() in ("", *map(str.strip, answers))
        if not is_copy and not is_conversation and not is_call:
            chat.row.note("with a prompt that ends in the start of an answer, which is continued")
            break
        if not is_copy:
            chat.row.note("with a conversation whose own last answer is left out")
        messages.pop()
    return replace(chat, messages=messages, first_trained=min(chat.first_trained, len(messages)))


def answered(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Append the answer to the prompt. If the prompt ends in a prefilled turn, the answer continues it."""
    if not prompt or not answer or prompt[-1]["role"] != "assistant" or answer[0]["role"] != "assistant":
        return prompt + answer
    prefill = prompt[-1]["content"]
    turn = prompt[-1] | answer[0] | {"content": prefill + answer[0]["content"], "given": len(prefill)}
    return [*prompt[:-1], turn, *answer[1:]]


def count_copies(chat: Chat) -> None:
    """Mark a column that only repeats a message as used, since nothing in it is lost."""
    columns = chat.row.value
    if isinstance(columns, Columns) and (unused := columns.unused()):
        contents = [message["content"] for message in chat.messages]
        columns.used.update(name for name in unused if chat.row.peek(name) in (*contents, chat.messages))


def _chosen_conversation(context: Chat, messages: list[Message]) -> Chat:
    chat = replace(context, messages=messages, first_trained=0, plain=False, listed=True)
    add_system(chat)
    said = "".join(message["content"] for message in chat.messages)
    if any(message["content"].strip() not in said for message in context.messages):
        chat.row.note("with a prompt that is left out, since the chosen conversation lacks it")
    return chat


def _completed(context: Chat, name: str, prompt_column: str | None, trains_history: bool) -> Chat:
    row = context.row
    cell = row.value[name]
    answer = turns(cell, "assistant", row, context.tools)
    if answer[0]["role"] in ("system", "user"):
        if name == "chosen":
            return _chosen_conversation(context, answer)
        if isinstance(cell, str):  # the model is to write a chat as JSON
            answer = [{"role": "assistant", "content": row.check_text(cell)}]
    chat, n_asked = context, len(context.messages)
    if answer[0]["role"] == "assistant":
        chat = without_answer(context, prompt_column, [answer[0]["content"]])
        is_prefilled = bool(chat.messages) and chat.messages[-1]["role"] == "assistant"
        n_asked = len(chat.messages) - is_prefilled
    chat.first_trained = min(chat.first_trained, n_asked) if trains_history else n_asked
    chat.messages = answered(chat.messages, answer)
    return chat


def _answer_column(row: Row, context: Chat, is_conversation: bool) -> str | None:
    """Find the answer's column. Beside a chat that has answers, a column may be only a summary, copy or score."""
    names = (*ANSWER_COLUMNS, "chosen")
    if not is_conversation:
        return _filled(row, names) or _column(row, ANSWER_COLUMNS)
    if not any(message["role"] == "assistant" for message in context.messages):
        return _filled(row, names)
    last = context.messages[-1]
    is_finished = last["role"] == "assistant"
    name = _filled(row, ("completion", "chosen") if is_finished else ("completion", "output", "response", "chosen"))
    cell = row.peek(name or "")
    is_copy = is_finished and isinstance(cell, str) and cell.strip() == last["content"].strip()
    return None if is_copy or isinstance(cell, int | float) else name


def unread_verdict(row: Row) -> str | None:
    """Return the column that may say whether the row's answer is good, as KTO's does, unless it has been read."""
    if not isinstance(row.value, Columns) or "rejected" in row.value:
        return None
    label = row.peek("label")
    is_verdict = isinstance(label, bool) or ("csv" in row.origin and key(label) in ("true", "false"))
    name = "label" if is_verdict and _filled(row, ("completion", "output", "response", *CHAT_COLUMNS)) else "kto_tag"
    return name if name not in row.value.used and truth(row.peek(name)) is not None else None


def _from_columns(row: Row, prompt_column: str | None, completion_column: str | None) -> Chat:
    asked = _context_column(row, prompt_column)
    has_answer = completion_column or _column(row, (*ANSWER_COLUMNS, "chosen"))
    is_conversation = asked in CHAT_COLUMNS and not (prompt_column and has_answer)
    if asked and (has_answer or (is_conversation and not is_blank(row.peek(asked)))):
        context = context_of(row, None if is_conversation else prompt_column)
        assert context
        name = _column(row, (), completion_column) or _answer_column(row, context, is_conversation)
        trains_history = bool(completion_column) or not is_conversation
        return _completed(context, name, prompt_column, trains_history) if name else context
    if "text" in row.value:
        refuse_printed(row.value["text"], row)
        said = [{"role": "assistant", "content": text_of(row.value["text"], row)}]
        return Chat(said, text=True, row=row, pictures=_pictures(row))
    if "input_ids" in row.value:
        return Chat([], row=row, tokens=branch_of(row), pictures=pictures_of(row))
    if any(key(m.get("role", m.get("from"))) != "assistant" for m in listed_messages(row.peek("chosen"), "user", row)):
        return _completed(empty_chat(row), "chosen", None, False)
    if is_conversation:
        return Chat([], listed=True, row=row)
    shapes = "messages, conversations, instruction/output, prompt/completion, question/answer, text or input_ids"
    raise unknown(row, f"{shapes} (or name columns with --prompt-column and --completion-column)")


def conversation(row: Row, prompt_column: str | None = None, completion_column: str | None = None) -> Chat:
    """Read a row as a chat to fine-tune on."""
    if isinstance(row.value, list):
        return Chat(messages_of(row.value, row), listed=True, row=row)
    if isinstance(row.value, str):
        if listed := listed_messages(row.value, "assistant", row):
            return Chat(messages_of(listed, row), listed=True, row=row)
        return Chat([{"role": "assistant", "content": text_of(row.value, row)}], text=True, row=row)
    if not isinstance(row.value, dict):
        raise unknown(row, "an object, a list of messages or text")
    chat = _from_columns(row, prompt_column, completion_column)
    count_copies(chat)
    return chat


def prompt(row: Row, prompt_column: str | None = None) -> Chat:
    """Read a row as a chat to sample from. A conversation's final answer is left out, and a prompt's is continued."""
    chat: Chat | None = None
    if isinstance(row.value, str):
        chat = Chat(turns(row.value, "user", row), plain=True, row=row)
    elif isinstance(row.value, list):
        chat = conversation(row)
    elif isinstance(row.value, dict):
        chat = context_of(row, prompt_column)
    if chat is None:
        raise unknown(row, f"one of {', '.join(PROMPT_COLUMNS)} or messages (or name it with --prompt-column)")
    answers = [answer for answer in map(row.peek, ANSWER_COLUMNS) if isinstance(answer, str)]
    chat = without_answer(chat, prompt_column, answers)
    if isinstance(row.value, dict | list) and all(is_blank(message["content"]) for message in chat.messages):
        raise row.error("the prompt is empty")
    count_copies(chat)
    return chat
