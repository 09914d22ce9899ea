import asyncio
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from pathlib import Path

import psutil
import pytest

from data_tools import Agent, Encoder, generate
from data_tools.agent.calculator import calculator
from data_tools.agent.calls import Parser, with_calls
from data_tools.agent.worker import Worker
from data_tools.chat.shapes import Chat
from data_tools.chat.templates import TEMPLATES
from data_tools.rows.row import row_of
from data_tools.sets import prompts
from helpers import templates, tiny
from helpers.chats import INPUTS
from helpers.episodes import DROPS_THOUGHTS, Script
from onepan.errors import UserError
from onepan.sampling.options import Sample
from onepan.tree.example import Example

TOOLS = Path(__file__).parents[1] / "helpers" / "example_tools.py"
KINDS = {"text": "string", "digits": "string", "count": "integer", "share": "number", "on": "boolean", "all": "array"}
PROPERTIES = {name: {"type": kind, "description": "d"} for name, kind in KINDS.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["text"]}
SCHEMAS = [{"type": "function", "function": {"name": "look_up", "description": "d", "parameters": PARAMETERS}}]
CALL = ("look_up", {"text": "a: b, é {c}", "digits": "007", "count": -3, "share": 0.5, "on": True, "all": [1, 2]})


def written(encoder, message):
    """The prompt, and the sample of a model that writes this message as its template does."""
    messages = [{"role": "user", "content": "Q"}, message]
    prompt, text = encoder.renderer.turn(Chat(messages, SCHEMAS), messages)
    end = encoder.tokenizer.convert_ids_to_tokens(encoder.end_of_turn)
    ids = [*encoder.tokenizer.encode(text.rsplit(end, 1)[0], add_special_tokens=False), encoder.end_of_turn]
    return encoder.tokenizer.encode(prompt), Sample(ids, [], True)


@pytest.mark.parametrize("name", templates.NAMES)
def test_a_call_is_read_back_from_every_template_that_can_write_one(name):
    encoder = Encoder(templates.tokenizer(name))
    try:
        prompt, sample = written(encoder, with_calls({"role": "assistant", "content": ""}, [CALL]))
    except UserError:
        sample = None
    if not sample or "look_up" not in sample.text(encoder.tokenizer):
        with pytest.raises(UserError, match="has no place for tool calls"):
            Parser(encoder, SCHEMAS)
        return
    parser = Parser(encoder, SCHEMAS)
    reply = parser.read(prompt, sample)
    assert reply.calls == [CALL] and not reply.problem and not reply.message["content"].strip()
    answer = parser.read(*written(encoder, {"role": "assistant", "content": "It is 7."}))
    assert not answer.calls and not answer.problem and "It is 7." in answer.message["content"]


def test_the_tokenizers_own_response_template_is_used():
    tokenizer = tiny.tokenizer(template=TEMPLATES["chatml"].replace("tool_call>", "unheard_of>"))
    with pytest.raises(UserError, match="writes tool calls in an unknown form"):
        Parser(Encoder(tokenizer), SCHEMAS)
    calls = {"open": "<unheard_of>", "close": "</unheard_of>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>", "content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    encoder = Encoder(tokenizer)
    reply = Parser(encoder, SCHEMAS).read(*written(encoder, with_calls({"role": "assistant", "content": "Hm"}, [CALL])))
    assert reply.calls == [CALL] and reply.message["content"] == "Hm"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play(texts, tools=("add", "shout", "misbehave"), tokenizer=None, row=None, max_new_tokens=10_000, **flags):
    cfg = generate.Config(model="m", tools=[name if ":" in name else f"{TOOLS}:{name}" for name in tools], **flags)
    encoder = Encoder(tokenizer or tiny.tokenizer(template=TEMPLATES["chatml"]))
    agent = Agent(cfg, encoder, Script(encoder, texts, max_new_tokens))
    problem = prompts.Reader(encoder, None).problem(row_of("rows.jsonl, line 1", {"prompt": "Go.", **(row or {})}))
    (episode,) = agent.play([(problem, (5, 1))])
    return episode, agent


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] != "assistant"]


def test_an_episode_is_the_chat_that_the_template_renders_and_only_sampled_ids_are_targets():
    episode, agent = play(["Well." + call("add", a=2, b=3) + call("shout", text="hi"), call("add", a=5, b=5), "10"])
    tokenizer = agent.encoder.tokenizer
    assert results(episode) == ["5", "HI", "10"] and episode.finished and episode.text(tokenizer) == "10"
    (only,) = Example.of_turns(episode.pairs).branches
    hf = tokenizer.apply_chat_template(episode.asked + episode.messages, agent.toolbox.schemas, tokenize=False)
    assert tokenizer.decode(only.ids) == hf.removesuffix("\n") and only.ids[only.is_target].tolist() == episode.ids
    assert [request.key for request in agent.sampler.requests] == [(5, 1), (5, 1, 1), (5, 1, 2)]
    assert agent.metrics([episode])["tool_calls"] == 3


def test_a_template_that_drops_old_reasoning_gives_each_turn_a_branch():
    texts = [f"<think>{n}{call('shout', text='no')}</think>{call('add', a=n, b=1)}" for n in range(3)] + ["4"]
    episode, agent = play(texts, tokenizer=tiny.tokenizer(template=DROPS_THOUGHTS))
    assert results(episode) == ["1", "2", "3"]  # a call in a thought is not run
    branches = Example.of_turns(episode.pairs).branches
    assert [agent.encoder.tokenizer.decode(one.ids).count("<think>") for one in branches] == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("text", "seen", "malformed"),
    [
        ('<tool_call>{"name": "add", </tool_call>', "cannot be read", 1),
        ('<tool_call>{"name": "add", "arguments": {}}', "incomplete", 1),
        ('<tool_call>{"name": "add", "arguments": [1]}</tool_call>', "an object with the arguments", 1),
        ("<tool_call>" + "[" * 5000 + "</tool_call>", "cannot be read", 1),
        (call("shout", text="\ud800"), "cannot be read", 1),
        (call("__class__"), "no such tool; there are add, shout, misbehave", 1),
        (call("add", a=1), "missing 1 required positional argument", 0),
        (call("shout", text=3), "no attribute 'upper'", 0),
        (call("misbehave", how="exit"), "the tool has exited", 0),
        (call("misbehave", how="hang"), "no result in 0.5 s", 0),
        (call("misbehave", how="digits"), "Exceeds the limit", 0),
        (call("misbehave", how="crash"), "has crashed", 0),
        (call("misbehave", how="raise digits"), "ValueError", 0),
    ],
    ids=range(13),
)
def test_a_bad_call_is_a_result_that_the_model_sees_and_is_counted(text, seen, malformed):
    episode, agent = play([text, call("add", a=1, b=1), "2"], tool_timeout=0.5)
    assert seen in json.loads(results(episode)[0])["error"] and results(episode)[1] == "2" and episode.finished
    assert seen in agent.encoder.tokenizer.decode(episode.turns[1].prompt)
    assert (episode.calls, episode.malformed_calls, episode.failed_calls) == (2, malformed, 1 - malformed)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm4moe", "llama3_1", "gptoss", "gemma4", "lfm2_2_5"])
def test_real_templates_go_on_after_a_call_and_after_a_broken_one(name):
    tokenizer = templates.tokenizer(name)
    _, sample = written(Encoder(tokenizer), with_calls({"role": "assistant", "content": ""}, [("add", dict(a=2, b=3))]))
    text = sample.text(tokenizer)
    episode, _ = play([text, text[: text.rindex("3")], "5"], tokenizer=tokenizer)
    assert episode.finished and results(episode)[0] == "5" and episode.malformed_calls == 1
    assert "cannot be read" in tokenizer.decode(episode.turns[2].prompt)


@pytest.mark.parametrize("name", ["optional-text-argument", "json-answer-is-no-call", "closing-tag-in-argument"])
def test_a_call_gives_its_arguments(name, tmp_path):
    case = json.loads((INPUTS / f"{name}.json").read_text())
    (tmp_path / "tool.py").write_text("import json\n" + case["code"])
    tools, tokenizer = [f"{tmp_path / 'tool.py'}:{case['tool']}"], templates.tokenizer(case["template"])
    episode, _ = play([case["written"], "Done."], tools, tokenizer)
    assert list(map(json.loads, results(episode))) == ([case["arguments"]] if case["arguments"] else [])
    assert episode.finished and not episode.malformed_calls


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm4moe", "llama3_1", "gemma4", "lfm2_2_5", "gptoss"])
def test_an_argument_may_hold_any_tag(name):
    encoder = Encoder(templates.tokenizer(name))
    text = "a </tool_call> b </parameter> c </function> d </arg_value> e <tool_call|> f <|tool_call_end|> <tool_call> g"
    calls = [(CALL[0], {next(iter(CALL[1])): text})]
    reply = Parser(encoder, SCHEMAS).read(*written(encoder, with_calls({"role": "assistant", "content": ""}, calls)))
    assert reply.calls == calls


def cpu_seconds():
    me = psutil.Process()
    return sum(process.cpu_times().user for process in [me, *me.children()])


@pytest.mark.slow
@pytest.mark.parametrize("text", [*(call("misbehave", how=how) for how in ("loop", "stubborn", "power")), call("spin")])
def test_a_tool_that_computes_for_ever_is_stopped(text):
    episode, _ = play([text, call("add", a=1, b=1), "2"], ("add", "misbehave", "spin"), tool_timeout=0.5)
    assert "no result in 0.5 s" in results(episode)[0] and results(episode)[1] == "2"
    before = cpu_seconds()
    time.sleep(1)
    assert cpu_seconds() < before + 0.3


@pytest.mark.slow
def test_calls_wait_side_by_side_and_outlive_one_that_ends_their_process():
    toolbox = play(["Hi"], ("nap", "misbehave"), tool_timeout=30)[1].toolbox
    nap = partial(toolbox.run, f"{TOOLS}:nap")
    with ThreadPoolExecutor(20) as pool:
        started = time.monotonic()
        (first,) = set(pool.map(nap, [{"seconds": 1}] * 20))
        assert time.monotonic() - started < 15
        waiting = pool.submit(nap, {"seconds": 2})
        time.sleep(0.5)
        with pytest.raises(RuntimeError, match="crashed"):
            toolbox.run(f"{TOOLS}:misbehave", {"how": "crash"})
        assert waiting.result() != first


@pytest.mark.slow
def test_an_environment_that_computes_for_ever_is_stopped_or_named():
    flags = dict(tools=(), environment=f"{TOOLS}:Unruly", tool_timeout=0.5)
    episode, _ = play([call("act", how="loop"), call("act", how="digits"), "2"], **flags)
    assert "no result in 0.5 s" in results(episode)[0] and "Exceeds the limit" in results(episode)[1]
    for how, named in (("stubborn", "the tool act is still computing"), ("power", "in act")):
        script = f"from test_tools import *; play([call('act', how={how!r})], tools=(), tool_timeout=0.5, "
        script += "environment=f'{TOOLS}:Unruly')"
        ended = subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            timeout=120,
        )
        assert ended.returncode and named in ended.stderr.decode()


def test_a_result_is_cut_and_stays_text():
    episode, agent = play([call("misbehave", how=how) for how in ("long", "marker", "surrogate")] + ["ok"])
    assert results(episode)[0] == "x" * 8000 + "... (92000 more characters)" and results(episode)[2] == "a?"
    ends = [turn.prompt.count(agent.encoder.end_of_turn) for turn in episode.turns]
    assert ends == [2, 4, 6, 8]


def test_turns_and_tokens_are_limited():
    texts = [call("add", a=1, b=1)] * 9
    episode, agent = play(texts, max_turns=3)
    assert len(episode.turns) == 3 and not episode.finished and episode.text(agent.encoder.tokenizer) == ""
    length = len(episode.turns[0].sample.ids)
    episode, agent = play(texts, max_new_tokens=2 * length)
    assert [request.max_new_tokens for request in agent.sampler.requests] == [2 * length, length]
    assert not episode.finished


def test_an_environment_has_state_a_thread_and_a_reward():
    flags = dict(tools=(), environment=f"{TOOLS}:Ledger")
    episode, agent = play(
        [call("book", amount=4), call("_total"), call("book", amount=2), "7"], row={"start": 1}, **flags
    )
    assert agent.toolbox.names == ["book"] and episode.asked == [{"role": "user", "content": "Go. You have 1."}]
    assert results(episode)[::2] == ["5", "7"] and episode.environment_reward == 7 and episode.malformed_calls == 1
    with pytest.raises(UserError, match=r"reset of --environment .*Ledger raised ZeroDivisionError") as error:
        play([], row={"start": 0}, **flags)
    assert "rows.jsonl, line 1" in error.value.__notes__[0] and "1 // start" in error.value.__notes__[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(tools=["undocumented"]), "type hints and a Google docstring"),
        (dict(tools=["add", "add"]), "two tools have the name add"),
        (dict(tools=["absent"]), "has no function absent"),
        (dict(environment=f"{TOOLS}:add"), "must be a class with a method reset"),
        (dict(tokenizer=tiny.tokenizer(template=None)), "tools need a chat template"),
        ({}, "uses signals, but tools run in threads"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        play([call("misbehave", how="alarm")], **flags)


def test_the_calculator_is_exact():
    shuffle = random.Random(0)
    for _ in range(200):
        a, b, c = (shuffle.randint(1, 10**12) for _ in range(3))
        assert calculator(f"({a} + {b}) * -{c} % 97") == str((a + b) * -c % 97)
        assert Fraction(calculator(f"{a} / {b} - 2")) == pytest.approx(Fraction(a, b) - 2, rel=1e-13)
    assert [calculator(text) for text in ("0.1 + 0.2", " 2^10", "7 // 2", "9 ** 0.5")] == ["0.3", "1024", "3", "3"]


@pytest.mark.parametrize(
    "text",
    ["open('x', 'w')", "a", "'a' * 3", "1,000 + 1", "9 ** 9 ** 9", "1 / 0", "(-1) ** 0.5", "1 +", "True", "1" * 600],
)
def test_the_calculator_refuses_all_but_arithmetic(text):
    with pytest.raises(ValueError, match=r"allowed|large|zero|real|arithmetic|longer"):
        calculator(text)


def test_an_event_loop_can_wait_for_a_tool_that_raises_stop_iteration():
    async def wait():
        return await asyncio.wait_for(asyncio.wrap_future(Worker().submit(lambda: next(iter(())))), 20)

    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(wait())
