"""Converting rows of many shapes to one: a chat, or for a preference row two.

Probing a row uses `row.peek`, and `row.value[name]` is kept for what goes into the chat: the rest is named as unused.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from data_tools.chat.messages import Message, listed_messages, messages_of, refuse_printed, schemas_of, truth, turns
from data_tools.rows.cells import MEDIA, PICTURE_COLUMNS, decoded, holds_media, pictures_of, text_of
from data_tools.rows.row import Columns, Row, is_blank, key
from onepan.tree.example import Branch

CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat", "dialog")
PROMPT_COLUMNS = ("instruction", "problem", "prompt", "question", "query", "input")
ANSWER_COLUMNS = ("completion", "output", "response", "solution", "answer", "target")
COLUMNS = (*CHAT_COLUMNS, *PROMPT_COLUMNS, *ANSWER_COLUMNS, "system", "text", "chosen", "rejected")
IGNORED = -100  # the label of a token that is no target
_A_PROMPT = f"one of {', '.join(PROMPT_COLUMNS)} or messages (or name it with --prompt-column)"
# Remarks on a row that would be trained as something else than it says.
_ESSENTIAL = re.compile(
    r"with an unused (column '((answer_)?(choice|option)(s|_?[a-e\d])?|passages?|body|article|paragraph|endings|[a-d])'"
    r"|key '(loss_)?weight' in a message)"
)
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant):[ ]?")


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


def _unknown(row: Row, expected: str) -> Exception:
    found = ", ".join(row.value) if isinstance(row.value, dict) else f"a {type(row.value).__name__}"
    return row.error(f"expected {expected}; found {found}")


def _pictures(row: Row) -> list[Any]:
    """Return the row's pictures, and refuse other media. Beside pictures, a column such as image_url is just unused."""
    pictures = pictures_of(row)
    for name in filter(MEDIA.fullmatch, row.value):
        if holds_media(row, name) and not (pictures and re.search("image|img", name)):
            raise row.error(f"has the column {name!r}; only text can be trained, and pictures in `image` or `images`")
    return pictures


def _empty_chat(row: Row) -> Chat:
    """Make a chat with the row's tools, template options and pictures, and no messages yet."""
    name = _filled(row, ("tools", "functions"))
    tools = schemas_of(row.value[name], row) if name and schemas_of(row.peek(name), row) is not None else None
    options = decoded(row.value["chat_template_kwargs"]) if _filled(row, ("chat_template_kwargs",)) else {}
    if not isinstance(options, dict):
        raise row.error('chat_template_kwargs must be a JSON object, such as {"enable_thinking": false}')
    options = {name: value for name, value in options.items() if value is not None}
    return Chat([], tools or None, row=row, options=options, pictures=_pictures(row))


def _add_system(chat: Chat) -> None:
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


def _context_of(row: Row, prompt_column: str | None, expected: str = _A_PROMPT) -> Chat:
    """Read the row's conversation or prompt column, after any system text and history."""
    name = _context_column(row, prompt_column) if isinstance(row.value, dict) else None
    if name is None:
        raise _unknown(row, expected)
    chat = _empty_chat(row)
    if name in CHAT_COLUMNS and not prompt_column:
        refuse_printed(row.value[name], row)
        listed = decoded(row.value[name])
        if not isinstance(listed, list) and not is_blank(listed):
            raise row.error(f"{name} is not a list of messages")
        chat.messages, chat.listed = messages_of(listed if isinstance(listed, list) else [], row, chat.tools), True
    else:
        _question(chat, name, prompt_column)
    _add_system(chat)
    return chat


def _without_answer(chat: Chat, prompt_column: str | None, answers: list[str]) -> Chat:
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


def _answered(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Append the answer to the prompt. If the prompt ends in a prefilled turn, the answer continues it."""
    if not prompt or not answer or prompt[-1]["role"] != "assistant" or answer[0]["role"] != "assistant":
        return prompt + answer
    prefill = prompt[-1]["content"]
    turn = prompt[-1] | answer[0] | {"content": prefill + answer[0]["content"], "given": len(prefill)}
    return [*prompt[:-1], turn, *answer[1:]]


def _count_copies(chat: Chat) -> None:
    """Mark a column that only repeats a message as used, since nothing in it is lost."""
    columns = chat.row.value
    if isinstance(columns, Columns) and (unused := columns.unused()):
        contents = [message["content"] for message in chat.messages]
        columns.used.update(name for name in unused if chat.row.peek(name) in (*contents, chat.messages))


def _chosen_conversation(context: Chat, messages: list[Message]) -> Chat:
    chat = replace(context, messages=messages, first_trained=0, plain=False, listed=True)
    _add_system(chat)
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
        chat = _without_answer(context, prompt_column, [answer[0]["content"]])
        is_prefilled = bool(chat.messages) and chat.messages[-1]["role"] == "assistant"
        n_asked = len(chat.messages) - is_prefilled
    chat.first_trained = min(chat.first_trained, n_asked) if trains_history else n_asked
    chat.messages = _answered(chat.messages, answer)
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


def _numbers(row: Row, name: str, length: int | None = None) -> np.ndarray:
    values = decoded(row.value[name])
    if not isinstance(values, list) or not all(isinstance(n, int) and abs(n) < 2**31 for n in values):
        raise row.error(f"{name} must be a list of whole numbers")
    if length is not None and len(values) != length:
        raise row.error(f"{name} has {len(values)} entries for {length} input_ids")
    return np.array(values, np.int64)


def _branch_of(row: Row) -> Branch:
    """Read a row that holds token ids in place of text: `input_ids`, with `labels` or a mask."""
    ids = _numbers(row, "input_ids")
    is_target = np.ones(len(ids), bool)
    if isinstance(decoded(row.peek("labels")), list):
        labels = _numbers(row, "labels", len(ids))
        is_target = labels != IGNORED
        if (labels != ids)[is_target].any():
            raise row.error(f"each label must be its token or {IGNORED}; do not shift the labels")
    for name in ("completion_mask", "assistant_masks", "loss_mask"):
        if row.peek(name) is not None:
            is_target &= _numbers(row, name, len(ids)) != 0
    if row.peek("attention_mask") is not None:
        is_real = _numbers(row, "attention_mask", len(ids)) != 0
        ids, is_target = ids[is_real], is_target[is_real]
    is_target[:1] = False
    return Branch(ids, is_target)


def _from_columns(row: Row, prompt_column: str | None, completion_column: str | None) -> Chat:
    asked = _context_column(row, prompt_column)
    has_answer = completion_column or _column(row, (*ANSWER_COLUMNS, "chosen"))
    is_conversation = asked in CHAT_COLUMNS and not (prompt_column and has_answer)
    if asked and (has_answer or (is_conversation and not is_blank(row.peek(asked)))):
        context = _context_of(row, None if is_conversation else prompt_column)
        name = _column(row, (), completion_column) or _answer_column(row, context, is_conversation)
        trains_history = bool(completion_column) or not is_conversation
        return _completed(context, name, prompt_column, trains_history) if name else context
    if "text" in row.value:
        refuse_printed(row.value["text"], row)
        said = [{"role": "assistant", "content": text_of(row.value["text"], row)}]
        return Chat(said, text=True, row=row, pictures=_pictures(row))
    if "input_ids" in row.value:
        return Chat([], row=row, tokens=_branch_of(row), pictures=pictures_of(row))
    if any(key(m.get("role", m.get("from"))) != "assistant" for m in listed_messages(row.peek("chosen"), "user", row)):
        return _completed(_empty_chat(row), "chosen", None, False)
    if is_conversation:
        return Chat([], listed=True, row=row)
    shapes = "messages, conversations, instruction/output, prompt/completion, question/answer, text or input_ids"
    raise _unknown(row, f"{shapes} (or name columns with --prompt-column and --completion-column)")


def conversation(row: Row, prompt_column: str | None = None, completion_column: str | None = None) -> Chat:
    """Read a row as a chat to fine-tune on."""
    if isinstance(row.value, list):
        return Chat(messages_of(row.value, row), listed=True, row=row)
    if isinstance(row.value, str):
        if listed := listed_messages(row.value, "assistant", row):
            return Chat(messages_of(listed, row), listed=True, row=row)
        return Chat([{"role": "assistant", "content": text_of(row.value, row)}], text=True, row=row)
    if not isinstance(row.value, dict):
        raise _unknown(row, "an object, a list of messages or text")
    chat = _from_columns(row, prompt_column, completion_column)
    _count_copies(chat)
    return chat


def prompt(row: Row, prompt_column: str | None = None) -> Chat:
    """Read a row as a chat to sample from. A conversation's final answer is left out, and a prompt's is continued."""
    if isinstance(row.value, str):
        chat = Chat(turns(row.value, "user", row), plain=True, row=row)
    else:
        chat = conversation(row) if isinstance(row.value, list) else _context_of(row, prompt_column)
    answers = [answer for answer in map(row.peek, ANSWER_COLUMNS) if isinstance(answer, str)]
    chat = _without_answer(chat, prompt_column, answers)
    if isinstance(row.value, dict | list) and all(is_blank(message["content"]) for message in chat.messages):
        raise row.error("the prompt is empty")
    _count_copies(chat)
    return chat


def _is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"(\s*\n\n)?Human:", value))


def _transcript(text: str, row: Row) -> list[Message]:
    """Split "Human: ... Assistant: ..." into messages."""
    parts = _SPEAKER.split(text)
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": row.check_text(said)}
        for speaker, said in zip(parts[1::2], parts[2::2])
    ]


def _side_columns(row: Row) -> tuple[str, str]:
    """Return the names of the chosen and the rejected column."""
    columns = row.value.keys() if isinstance(row.value, dict) else set()
    if columns >= {"output_1", "output_2", "label"}:
        label = key(row.value["label"]).removesuffix(".0")
        if label not in ("1", "2"):
            raise row.error(f"label must be 1 or 2, the better output, not {label!r}")
        return f"output_{label}", f"output_{3 - int(label)}"
    for names in (("chosen", "rejected"), ("preferred_output", "non_preferred_output")):
        if columns >= set(names):
            return names
    raise _unknown(row, "chosen and rejected")


def _prompt_of_pair(row: Row, prompt_column: str | None) -> Chat:
    request = decoded(row.peek("input"))
    if isinstance(request, dict) and "messages" in request and not prompt_column:  # OpenAI's, with any tools
        columns = Columns({key(name): value for name, value in decoded(row.value["input"]).items()})
        columns.update({name: row.peek(name) for name in PICTURE_COLUMNS if name in row.value})
        inner = row._replace(value=columns)
        context = _prompt_of_pair(inner, None)
        for remark in inner.remarks():
            row.note(remark)
        outer = _empty_chat(row)
        return replace(context, tools=context.tools or outer.tools, options=outer.options | context.options)
    chat = _context_of(row, prompt_column, "a prompt beside chosen and rejected")
    asked = "" if chat.listed else chat.messages[-1]["content"]
    if _is_transcript(asked) and len(transcript := _transcript(asked, row)) > 1:
        spoken = [message for message in transcript if not is_blank(message["content"])]
        chat = replace(chat, messages=chat.messages[:-1] + spoken, plain=False)
    return chat


def sides_of(row: Row, prompt_column: str | None = None) -> tuple[Chat, Chat]:
    """Return the chosen and the rejected conversation. The whole turns that both start with are the prompt."""
    names = _side_columns(row)
    start = _empty_chat(row)
    cells = [row.value[name] for name in names]
    if all(map(_is_transcript, cells)):
        sides = [_transcript(cell, row) for cell in cells]
    else:
        sides = [turns(cell, "assistant", row, start.tools) for cell in cells]
    are_answers = [side[0]["role"] in ("assistant", "tool") for side in sides]
    if any(are_answers):  # a whole conversation brings its own prompt
        start = _prompt_of_pair(row, prompt_column)
    if any(side[0]["role"] == "assistant" for side in sides):
        start = _without_answer(start, prompt_column, [side[-1]["content"] for side in sides])
    chats = []
    for side, is_answer in zip(sides, are_answers):
        chats.append(replace(start, messages=_answered(start.messages, side) if is_answer else side, row=row))
        _add_system(chats[-1])
    chosen, rejected = (chat.messages for chat in chats)
    same = next((n for n, (a, b) in enumerate(zip(chosen, rejected)) if a != b), min(len(chosen), len(rejected)))
    if any(message["role"] in ("system", "user") for message in chosen[same : same + 1] + rejected[same : same + 1]):
        row.note("whose sides have different prompts")
    first = replace(chats[0], first_trained=same, other_side=rejected)
    second = replace(chats[1], first_trained=same, other_side=chosen)
    _count_copies(first)
    return first, second
