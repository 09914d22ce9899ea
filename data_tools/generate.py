"""Try a model or an adapter: on one prompt, on a file of prompts, or in a chat when given neither.

python data_tools/generate.py --model runs/sft --prompt "What is 12 + 30?"
"""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.console import printable, say
from common.flags import flag
from common.launching import launch
from common.paths import new_jsonl
from common.run.log import plain
from data_tools.agent.flags import AgentFlags
from data_tools.chat import reasoning, shapes
from data_tools.chat.messages import Message
from data_tools.chat.shapes import Chat
from data_tools.rows import rows
from data_tools.rows.cells import PICTURE_COLUMNS
from data_tools.rows.row import Row, counted, key, row_of
from data_tools.sets import prompts
from data_tools.shared.flags import SamplingFlags
from data_tools.shared.inference import Responder, saved_beside
from onepan import files
from onepan.errors import UserError, require


@dataclass(kw_only=True)
class Config(AgentFlags, SamplingFlags):
    model: str
    """A hub name, or the folder of a model or an adapter."""
    prompt: str | None = None
    """Answer this one prompt."""
    data: list[str] = field(default_factory=list)
    """Files of prompts: one a line, or rows such as the recipes read."""
    out: str | None = None
    """Write the answers to this new JSONL file, each with its row's other columns."""
    template: bool = True
    """--no-template continues the bare text."""
    think: bool | None = None
    """--think and --no-think end each user turn in /think or /no think."""
    thinking_budget: int | None = flag(None, at_least=0)
    """Close the think block after this many tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.prompt is None or not self.data, "give --prompt or --data, not both")
        is_steered = self.think is not None or self.thinking_budget is not None
        require(not (is_steered and self.plays), "--think and --thinking-budget do not go with tools or rewards")

    @property
    def plays(self) -> bool:
        return bool(self.tools or self.environment or self.reward)


def prompt_ids(responder: Responder, chat: Chat, cfg: Config) -> list[int]:
    chat = replace(chat, messages=[dict(message) for message in chat.messages])
    for message in chat.messages:
        if message["role"] == "user" and cfg.think is not None:
            message["content"] += " /think" if cfg.think else " /no think"
    prompts.add_system(chat, cfg.system_prompt)
    ids = responder.encoder.prompt(chat, cfg.template)
    if responder.source.context and len(ids) >= responder.source.context:
        raise chat.row.error(f"fills the model's context of {responder.source.context} tokens")
    return ids


def answer(responder: Responder, chats: Sequence[Chat], cfg: Config, key: int = 0) -> list[str]:
    tokenizer, asked = responder.tokenizer, [prompt_ids(responder, chat, cfg) for chat in chats]
    if cfg.thinking_budget is None:
        return [sample.text(tokenizer) for sample in responder.sample(asked, key=key)]
    opener = tokenizer.encode(reasoning.THINK.opener, add_special_tokens=False)
    opened = [reasoning.opening(tokenizer, ids) for ids in asked]
    first = min(cfg.max_new_tokens, max(1, cfg.thinking_budget + len(opener) * (not all(opened))))
    starts = responder.sample(asked, key=key, max_new_tokens=first)
    going = [n for n, start in enumerate(starts) if not start.finished and first < cfg.max_new_tokens]
    for n in going:
        if channel := reasoning.unclosed(opened[n] + tokenizer.decode(starts[n].ids)):
            starts[n].ids.extend(tokenizer.encode(channel.closer, add_special_tokens=False))
    going = [n for n in going if len(asked[n] + starts[n].ids) < (responder.source.context or sys.maxsize)]
    rest = max(1, cfg.max_new_tokens - first)
    for n, end in zip(
        going, responder.sample([asked[n] + starts[n].ids for n in going], key=key + 1, max_new_tokens=rest)
    ):
        starts[n] = end._replace(ids=starts[n].ids + end.ids)
    return [sample.text(tokenizer) for sample in starts]


def played(responder: Responder, chats: Sequence[Chat], cfg: Config) -> list[dict[str, Any]]:
    """Play an episode for each chat's row, and return records with its place, its messages and any rewards."""
    reader = prompts.Reader(responder.encoder, None, cfg.prompt_column, cfg.system_prompt, cfg.template)
    problems = [problem for chat in chats if (problem := reader.problem(chat.row))]
    rewards = responder.rewards(problems)
    if rewards and rewards.need_answers(cfg.reward):
        problems = prompts.with_answers(problems)
    episodes, tokenizer = responder.play(problems), responder.tokenizer
    if rewards:
        return rewards(problems, episodes).records
    return [
        {"prompt": one.prompt, "completion": episode.text(tokenizer), "messages": episode.messages, "row": one.where}
        for one, episode in zip(problems, episodes)
    ]


def with_columns(record: dict[str, Any], chat: Chat, out: Path | None, cfg: Config) -> dict[str, Any]:
    """Add the row's columns to its record. One whose name the record uses for another value gets `original_`."""
    row, columns = chat.row, chat.row.original
    if not isinstance(columns, dict):
        return record
    if chat.pictures and out:
        from data_tools.chat.pictures import converted

        columns = columns | converted(row, partial(saved_beside, out))
    elif chat.pictures:  # which have no place in a terminal
        columns = {name: cell for name, cell in columns.items() if key(name) not in PICTURE_COLUMNS}
    with_prompt = row_of(row.where, {**row.value, "prompt": record["prompt"]})
    if shapes.prompt(with_prompt, cfg.prompt_column).messages != chat.messages:  # it would be read as another prompt
        record = {name: value for name, value in record.items() if name != "prompt"}
    kept = {name: cell for name, cell in columns.items() if key(name) not in record}
    for name, cell in columns.items():
        if key(name) in record and record[key(name)] != cell:
            while key(name) in (*record, *map(key, kept)):
                name = f"original_{name}"
            kept[name] = cell
    return kept | record


def transcript(messages: Sequence[Message]) -> str:
    lines = []
    for message in messages:
        if message["content"]:
            lines.append(f"-> {message['content']}" if message["role"] != "assistant" else message["content"])
        for call in message.get("tool_calls", ()):
            lines.append(f"{call['function']['name']}({json.dumps(call['function']['arguments'], ensure_ascii=False)})")
    return "\n".join(lines)


def shown(record: dict[str, Any]) -> str:
    text = transcript(record["messages"]) if "messages" in record else record["completion"]
    return f"{text}\nreward: {record['reward']:g}" if "reward" in record else text


def reply_to(responder: Responder, asked: list[Message], cfg: Config) -> tuple[str, list[Message]]:
    """Answer one chat turn. Return the text to show, and the messages to add to the history."""
    if responder.has_tools:
        problem = prompts.Problem(np.array(prompt_ids(responder, Chat(asked), cfg)), asked, {}, [], "the prompt")
        (episode,) = responder.play([problem], key=len(asked))
        return transcript(episode.messages), episode.messages
    (reply,) = answer(responder, [Chat(asked)], cfg, key=len(asked))
    content = reasoning.last_message(reply)  # gpt-oss's template refuses its own markers in a message
    return reply, [{"role": "assistant", "content": content}]


def typed() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/quit"


def converse(responder: Responder, cfg: Config) -> None:
    say("/reset forgets the chat; /quit or Ctrl-D ends it")
    history: list[Message] = []
    while True:
        line = responder.world.on_main(typed)
        if line == "/quit":
            return
        if line == "/reset":
            history = []
        elif line:
            asked = history + shapes.turns(line, "user", Row("the prompt", line))
            try:
                reply, added = reply_to(responder, asked, cfg)
            except UserError as error:
                say(f"{error}; /reset starts afresh")
                continue
            say(reply)
            history = asked + added


def main(cfg: Config) -> None:
    out = new_jsonl(cfg.out) if cfg.out else None
    found = [Row("--prompt", cfg.prompt)] if cfg.prompt is not None else rows.read(cfg.data, shapes.COLUMNS)
    chats = [shapes.prompt(row, cfg.prompt_column) for _, row in zip(range(cfg.limit or sys.maxsize), found)]
    for chat in () if cfg.prompt_column or cfg.plays else chats:
        shapes.require_whole(chat.row)
    require(chats or not cfg.data, "--data holds no prompt")
    require(chats or not out, "--out needs --prompt or --data")
    require(chats or not (cfg.reward or cfg.environment), "--reward and --environment need --prompt or --data")
    responder = Responder(cfg.model, cfg)
    if not chats:
        return converse(responder, cfg)
    if cfg.plays:
        records = played(responder, chats, cfg)
    else:
        texts = answer(responder, chats, cfg)
        records = [{"prompt": chat.messages[-1]["content"], "completion": text} for chat, text in zip(chats, texts)]
    remarks = Counter(remark for chat in chats for remark in chat.row.remarks())
    if remarks and responder.world.is_main:  # apart from the answers, which may be piped
        print(
            printable(f"{len(chats):,} prompts{counted(remarks)}. Unused columns stay in the output"), file=sys.stderr
        )
    if not (out or cfg.data):
        return say(shown(records[0]))
    if cfg.plays:  # which drops the rows that lack an answer
        by_place = {chat.row.where: chat for chat in chats}
        chats = [by_place[record["row"]] for record in records]
    whole = (with_columns(record, chat, out, cfg) for record, chat in zip(records, chats))
    lines = (json.dumps(plain(record), default=str) for record in whole)
    if out:
        responder.world.on_main(lambda: files.write_text(out, "\n".join(lines) + "\n"))
    say(f"wrote {len(records):,} answers to {out}" if out else "\n".join(lines))


if __name__ == "__main__":
    launch(main, Config)
