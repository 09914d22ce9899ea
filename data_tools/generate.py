"""Try a model or an adapter: on one prompt, on a file of prompts, or in a chat when given neither.

python data_tools/generate.py --model runs/sft --prompt "What is 12 + 30?"
"""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from common import cli, files
from common.console import printable, say
from common.errors import UserError, require
from common.flags import flag
from data_tools.reading import rows, shapes, thoughts
from data_tools.reading.row import counted
from data_tools.reading.shapes import Chat, Message
from data_tools.shared.inference import Sampler, SamplingFlags


@dataclass(kw_only=True)
class Config(SamplingFlags):
    model: str
    prompt: str | None = None
    data: list[str] = field(default_factory=list)
    """Files of prompts: one a line, or rows such as the recipes read."""
    out: str | None = None
    """Write the answers to this new JSONL file."""
    template: bool = True
    """--no-template continues the bare text."""
    think: bool | None = None
    """--think and --no-think end each user turn in /think or /no think."""
    thinking_budget: int | None = flag(None, at_least=0)
    """Close the think block after this many tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.prompt is None or not self.data, "give --prompt or --data, not both")


def prompt_ids(sampler: Sampler, chat: Chat, cfg: Config) -> list[int]:
    messages = [dict(message) for message in chat.messages]
    for message in messages:
        if message["role"] == "user" and cfg.think is not None:
            message["content"] += " /think" if cfg.think else " /no think"
    if cfg.system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": cfg.system_prompt})
    ids = sampler.encoder.prompt(replace(chat, messages=messages), cfg.template)
    if sampler.source.context and len(ids) >= sampler.source.context:
        raise chat.row.error(f"fills the model's context of {sampler.source.context} tokens")
    return ids


def answer(sampler: Sampler, chats: Sequence[Chat], cfg: Config, key: int = 0) -> list[str]:
    tokenizer, prompts = sampler.tokenizer, [prompt_ids(sampler, chat, cfg) for chat in chats]
    if cfg.thinking_budget is None:
        return [sample.text(tokenizer) for sample in sampler.sample(prompts, key=key)]
    opener = tokenizer.encode(thoughts.THINK.opener, add_special_tokens=False)
    opened = [thoughts.opening(tokenizer, ids) for ids in prompts]
    first = min(cfg.max_new_tokens, max(1, cfg.thinking_budget + len(opener) * (not all(opened))))
    starts = sampler.sample(prompts, key=key, max_new_tokens=first)
    going = [n for n, start in enumerate(starts) if not start.finished and first < cfg.max_new_tokens]
    for n in going:
        if channel := thoughts.unclosed(opened[n] + tokenizer.decode(starts[n].ids)):
            starts[n].ids.extend(tokenizer.encode(channel.closer, add_special_tokens=False))
    going = [n for n in going if len(prompts[n] + starts[n].ids) < (sampler.source.context or sys.maxsize)]
    rest = max(1, cfg.max_new_tokens - first)
    for n, end in zip(
        going, sampler.sample([prompts[n] + starts[n].ids for n in going], key=key + 1, max_new_tokens=rest)
    ):
        starts[n] = end._replace(ids=starts[n].ids + end.ids)
    return [sample.text(tokenizer) for sample in starts]


def typed() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/quit"


def converse(sampler: Sampler, cfg: Config) -> None:
    say("/reset forgets the chat; /quit or Ctrl-D ends it")
    history: list[Message] = []
    while True:
        line = sampler.world.on_main(typed)
        if line == "/quit":
            return
        if line == "/reset":
            history = []
        elif line:
            asked = history + shapes.turns(line, "user", rows.Row("the prompt", line))
            try:
                (reply,) = answer(sampler, [Chat(asked)], cfg, key=len(asked))
            except UserError as error:
                say(f"{error}; /reset starts afresh")
                continue
            say(reply)
            content = thoughts.last_message(reply)  # gpt-oss's template refuses its own markers in a message
            history = [*asked, {"role": "assistant", "content": content}]


def main(cfg: Config) -> None:
    out = files.new_file(cfg.out) if cfg.out else None
    found = [rows.Row("--prompt", cfg.prompt)] if cfg.prompt is not None else rows.read(cfg.data, shapes.COLUMNS)
    chats = [shapes.prompt(row, cfg.prompt_column) for _, row in zip(range(cfg.limit or sys.maxsize), found)]
    require(chats or not cfg.data, "--data holds no prompt")
    require(chats or not out, "--out needs --prompt or --data")
    sampler = Sampler(cfg.model, cfg)
    if not chats:
        return converse(sampler, cfg)
    texts = answer(sampler, chats, cfg)
    remarks = Counter(remark for chat in chats for remark in chat.row.remarks())
    if remarks and sampler.world.is_main:  # apart from the answers, which may be piped
        print(printable(f"{len(chats):,} prompts{counted(remarks)}"), file=sys.stderr)
    lines = [
        json.dumps({"prompt": chat.messages[-1]["content"], "completion": text}) for chat, text in zip(chats, texts)
    ]
    if out:
        sampler.world.on_main(lambda: files.write_text(out, "\n".join(lines) + "\n"))
    say(f"wrote {len(lines):,} answers to {out}" if out else "\n".join(lines if cfg.data else texts))


if __name__ == "__main__":
    cli.launch(main, Config)
