"""Row shapes, and targets on chat templates."""

import json
import re

import pytest

from common.models.source import Source
from data_tools.chat import shapes, templates
from data_tools.chat.encoder import Encoder
from data_tools.chat.shapes import sides_of
from data_tools.rows.row import Row, key
from helpers import tiny
from helpers.chats import FORGETFUL, GEMMA, LLAMA3, TAGGED, messages
from onepan.errors import UserError


def row(value):
    return Row("a.jsonl, line 7", {key(k): v for k, v in value.items()} if isinstance(value, dict) else value)


def encode(value, template=tiny.CHATML, bos=False, **options):
    encoder = Encoder(tiny.tokenizer(template=template, bos=bos), **options)
    return encoder, encoder.example(shapes.conversation(row(value)))


def shown(value, template=tiny.CHATML, **options):
    encoder, example = encode(value, template, **options)
    return encoder.show(example)


def targets(value, template=tiny.CHATML, **options):
    return re.findall(r"\[\[(.*?)\]\]", shown(value, template, **options), re.DOTALL)


@pytest.mark.parametrize(
    ("template", "end"),
    [(tiny.CHATML, "<|im_end|>"), (TAGGED, "<|im_end|>"), (LLAMA3, "<|eot_id|>"), (GEMMA, "<end_of_turn>")],
)
def test_targets_are_the_answers_and_their_end_tokens(template, end):
    turns = messages("Say: the answer", "the answer", "You said the answer", "assistant")
    encoder, example = encode(turns, template, bos=True)
    assert targets(turns, template, bos=True) == [f"the answer{end}", f"assistant{end}"]
    ((ids, is_target),) = example.branches
    hf = encoder.tokenizer.apply_chat_template(turns, return_assistant_tokens_mask=template == TAGGED)
    assert ids.tolist() == hf["input_ids"][: len(ids)] and len(hf["input_ids"]) - len(ids) <= 1
    assert ids.tolist().count(1) == ("bos_token" in template)
    if template == TAGGED:
        assert is_target.tolist() == hf["assistant_masks"][: len(ids)]
    assert targets(turns, template, bos=True, last_turn_only=True) == [f"assistant{end}"]


def test_a_template_that_drops_earlier_reasoning_gives_a_branch_a_turn():
    turns = messages("a", "b", "c", "d")
    turns[1]["think"], turns[3]["reasoning_content"] = "one", "two"
    first, second = shown(turns, FORGETFUL).split("\n---\n")
    assert first.endswith("assistant\n[[<think>one</think>b<|im_end|>]]")
    assert second.endswith("[[<think>two</think>d<|im_end|>]]") and "one" not in second and second.count("[[") == 1
    assert targets(turns) == ["<think>one</think>b<|im_end|>", "<think>two</think>d<|im_end|>"]


def test_templates_that_change_the_prompt_once_an_answer_follows():
    moving = (  # as Mistral's: the system text stands in the last user turn only
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}<|endoftext|>{% endif %}{% endfor %}"
    )
    assert shown({"system": "S", "question": "Q", "answer": "A"}, moving) == "[INST]S Q[/INST][[A<|endoftext|>]]"
    dropping = (  # as DeepSeek-R1's: it opens the think block, and never renders one
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}"
        "{{ '<|im_start|>' if m.role == 'user' else '<|im_end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"
    )
    for answer in ({"content": "<think>\nT\n</think>\n\nA"}, {"content": "A", "think": "T"}):
        turns = [*messages("Q"), {"role": "assistant", **answer}]
        assert shown(turns, dropping) == "Q<|im_start|><think>\n[[T\n</think>\n\nA<|im_end|>]]"


def test_no_part_of_a_prompt_is_lost_and_json_answers_stay_text():
    value = {"question": "Q", "context": "C", "answer": '{"from": "Oslo"}', "history": '[["a", "b"]]'}
    assert shapes.conversation(row(value)).messages == messages("a", "b", "Q\n\nC", '{"from": "Oslo"}')


def test_without_a_template_the_end_token_is_trained_though_it_is_the_pad_token():
    assert shown({"prompt": "a:", "completion": " b"}, None, bos=True) == "<s>a:[[ b<|endoftext|>]]"
    assert shown({"text": "a b"}, bos=True) == "<s>[[a b<|endoftext|>]]"
    assert shown({"prompt": "<|im_start|>a:", "completion": " b"}) == "<|im_start|>a:[[ b<|endoftext|>]]"
    with pytest.raises(UserError, match=r"line 7: .*--chat-template"):
        encode(messages("a", "b"), None)


def test_an_answer_that_does_not_fit_whole_is_dropped_and_counted():
    for size in (100, 10**7):
        for row in (messages("x" * size, "b"), messages("a", "x" * size)):
            encoder, example = encode(row, max_length=40)
            assert example is None and encoder.notes == {"dropped: longer than --max-length": 1}
        encoder, example = encode(messages("a", "b", "c", "x" * size), max_length=60)
        assert encoder.show(example).endswith("[[b<|im_end|>]]")
        assert encoder.notes == {"without the turns past --max-length": 1}
        encoder, example = encode({"text": "x" * size}, max_length=40)
        assert example.n_tokens == 40 and encoder.notes == {"cut at --max-length": 1}
    length = encode(messages("a", "b"))[1].n_tokens
    assert encode(messages("a", "b"), max_length=length)[1] and not encode(messages("a", "b"), max_length=length - 1)[1]
    assert encode(messages("a", " "))[0].notes == {"dropped: no answer": 1}
    assert encode(messages("", "b"))[0].notes == {"dropped: empty prompt": 1}


SAME = [
    messages("Q", "A"),
    {"Messages": [{"Role": "USER", "Content": "Q"}, {"role": "Assistant", "content": "A", "tool_calls": None}]},
    {"messages": json.dumps(messages("Q", "A")), "id": 5},
    {"messages": messages([{"type": "text", "text": "Q"}], [{"type": "text", "text": "A"}])},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    {"conversations": [{"from": "user", "value": "Q"}, {"from": "assistant", "value": "A"}]},
    {"instruction": "Q", "output": "A"},
    {"instruction": "Q", "input": "", "output": "A", "text": "a formatted copy"},
    {"instruction": "Q", "input": None, "output": "A", "messages": None},
    {"prompt": "Q", "completion": "A"},
    {"prompt": messages("Q"), "completion": messages("Q", "A")[1:]},
    {"question": "Q", "answer": "A"},
]


@pytest.mark.parametrize("value", SAME, ids=range(len(SAME)))
def test_every_shape_gives_the_same_example(value):
    assert shown(value) == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n[[A<|im_end|>]]"


def test_alpaca_input_system_numbers_and_named_columns():
    expected = [{"role": "system", "content": "S"}, *messages("Q\n\nI", "5")]
    assert shapes.conversation(row({"instruction": "Q", "input": "I", "output": 5, "system": "S"})).messages == expected
    assert shapes.conversation(row({"de": "Q", "en": "A"}), "DE", "en").messages == messages("Q", "A")
    assert targets({"prompt": messages("a", "b", "c"), "completion": "d"}) == ["d<|im_end|>"]


@pytest.mark.parametrize("arguments", [{"city": "Oslo"}, '{"city": "Oslo"}'])
def test_tool_calls_are_trained_and_their_results_are_not(arguments):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    turns = [*messages("Q"), call, {"role": "tool", "content": "rain"}, {"role": "assistant", "content": "A"}]
    rendered = '<tool_call>{"name": "f", "arguments": {"city": "Oslo"}}</tool_call><|im_end|>'
    assert targets(turns, templates.TEMPLATES["chatml"]) == [rendered, "A<|im_end|>"]
    joining = templates.template_of("", "<|im_end|>", "").replace(
        "call.function | tojson", "'f' + call.function.arguments"
    )
    assert targets(turns, joining)[0] == '<tool_call>f{"city": "Oslo"}</tool_call><|im_end|>'
    call["tool_calls"][0]["function"]["name"] = "weather"
    with pytest.raises(UserError, match="leaves out"):
        encode(turns)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (messages([{"type": "image_url", "image_url": "x"}], "A"), "part of type 'image_url'"),
        ({"de": "Q", "en": "A"}, "found de, en"),
        ({"prompt": "Q"}, "found prompt"),
        ([{"role": "narrator", "content": "x"}], "the role 'narrator'"),
        ({"messages": "hello"}, "not a list of messages"),
        ([{"role": "system", "content": "S"}, *messages("Q", "A")], "refuses this chat: no system role"),
        ({"question": "Q", "answer": ["Paris", "paris"]}, "a list of 2 values"),
        (5, "found a int"),
    ],
)
def test_a_bad_row_is_named(value, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 7: .*{message}"):
        encode(value, GEMMA)


def test_templates_from_a_file_and_from_another_model(saved, tmp_path):
    (tmp_path / "t.jinja").write_text(LLAMA3.replace("\n", "\r\n"), encoding="utf-8-sig")
    for choice, expected in ((str(tmp_path / "t.jinja"), LLAMA3), (saved("qwen3"), tiny.CHATML), ("none", None)):
        source = Source(saved())
        templates.set_template(source, choice)
        assert source.tokenizer.chat_template == expected


PAIRS = [
    {"prompt": "Q", "chosen": "It is A", "rejected": "It is B"},
    {"instruction": "Q", "input": "", "output": "x", "chosen": "It is A", "rejected": "It is B"},
    {"chosen": messages("Q", "It is A"), "rejected": messages("Q", "It is B"), "prompt": "Q"},
    {"chosen": "\n\nHuman: Q\n\nAssistant: It is A", "rejected": "\n\nHuman: Q\n\nAssistant: It is B"},
    {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": "It is A", "rejected": "It is B"},
    {"input": "Q", "output_1": "It is B", "output_2": "It is A", "label": 2},
    {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "It is A"},
        "rejected": {"from": "gpt", "value": "It is B"},
    },
]


@pytest.mark.parametrize("value", PAIRS, ids=range(len(PAIRS)))
def test_every_pair_shape(value):
    chosen, rejected = sides_of(row(value))
    assert (chosen.messages, rejected.messages) == (messages("Q", "It is A"), messages("Q", "It is B"))


def test_transcripts_split_at_the_last_shared_turn_not_the_last_shared_word():
    start = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: It is "
    encoder = Encoder(tiny.tokenizer())
    sides = [
        encoder.show(encoder.example(side)) for side in sides_of(row({"chosen": start + "A", "rejected": start + "B"}))
    ]
    assert [re.findall(r"\[\[(.*?)\]\]", side) for side in sides] == [["It is A<|im_end|>"], ["It is B<|im_end|>"]]
