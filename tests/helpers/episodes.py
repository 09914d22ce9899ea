"""Episodes for tests: from a script, or from a tiny model that has learned to call a tool."""

import random
from concurrent.futures import Future, wait
from types import SimpleNamespace

import pytest
from transformers.utils import get_json_schema

from common import Sampler
from data_tools import Agent
from data_tools.agent.guess import Guess
from data_tools.chat.templates import TEMPLATES
from helpers import tiny
from helpers.runs import jsonl, run
from onepan.sampling.options import Sample

# It names the tools and no more, which keeps prompts short.
KEEPS_THOUGHTS = TEMPLATES["chatml"].replace("(tools | tojson)", "(tools | map(attribute='function.name') | join)")
DROPS_THOUGHTS = KEEPS_THOUGHTS.replace(
    "{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
)


def finish(job, samples, requests=None):
    """Run a job to its end, with these answers to its requests."""
    answer, samples = None, iter(samples)
    while True:
        try:
            asked = job.send(answer)
        except StopIteration as end:
            return end.value
        if isinstance(asked, Future):
            wait([asked])
            answer = asked
        else:
            answer = next(samples)
            if requests is not None:
                requests.append(asked)


class Script:
    """In a sampler's place. Every episode's turns are these texts, each with the token that ends a turn."""

    version, context, metrics = 0, None, staticmethod(Sampler.metrics)

    def __init__(self, encoder, texts, max_new_tokens=10_000):
        turns = [[*encoder.tokenizer.encode(text, add_special_tokens=False), encoder.end_of_turn] for text in texts]
        self.samples = [Sample(ids, [0.0] * len(ids), True) for ids in turns]
        self.options, self.requests = SimpleNamespace(max_new_tokens=max_new_tokens), []

    def start(self, jobs, greedy=False):
        return lambda: [finish(job, self.samples, self.requests) for job in jobs]


def recorded_episodes(monkeypatch: pytest.MonkeyPatch):
    """A list that gets every episode played from now on."""
    episodes, play = [], Agent.play

    def recorded(*args, **options):
        found = play(*args, **options)
        episodes.extend(found)
        return found

    monkeypatch.setattr(Agent, "play", recorded)
    return episodes


def random_game(shuffle):
    game = Guess()
    messages = [{"role": "user", "content": "Play." + game.reset(shuffle.randint(1, 3))}]
    while not game.is_found and len(messages) < 7:
        number = shuffle.randint(1, 3)
        call = {"type": "function", "function": {"name": "guess", "arguments": {"number": number}}}
        thought = f"<think>{shuffle.choice('abc')}</think>"
        messages.append({"role": "assistant", "content": thought, "tool_calls": [call]})
        messages.append({"role": "tool", "name": "guess", "content": game.guess(number)})
    ending = [{"role": "assistant", "content": "<think>a</think>Done."}]
    return {"messages": messages + ending if game.is_found else messages[:-1], "tools": [get_json_schema(Guess.guess)]}


def train_player(folder, start=None):
    if not start:
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "guess", "arguments": '])
        start = tiny.save(folder / "start", tok=tokenizer, sharp=1.0, vocab_size=len(tokenizer))
    (folder / "template.jinja").write_text(DROPS_THOUGHTS)
    games = jsonl(folder / "games.jsonl", [random_game(random.Random(n)) for n in range(200)])
    settings = dict(max_steps=150, global_batch=4, lr=1e-2, eval_rows=0, save_steps=0)
    run("sft", model=start, data=games, chat_template=folder / "template.jinja", out=folder / "player", **settings)
    return str(folder / "player")
