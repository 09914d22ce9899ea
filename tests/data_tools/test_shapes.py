"""Rows as public datasets have them: each is read as its plain twin, counted or refused."""

import datetime
import json
import re
from decimal import Decimal

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from data_tools.chat import shapes, templates
from data_tools.chat.encoder import Encoder
from data_tools.chat.shapes import sides_of
from data_tools.rows import rows
from data_tools.rows.row import row_of
from helpers import tiny
from helpers.chats import INPUTS, given, messages
from onepan.errors import UserError

TIDE = given("non-ascii-tool-arguments")["tools"]


@pytest.fixture(scope="module")
def encoder():
    return Encoder(tiny.tokenizer(template=templates.TEMPLATES["chatml"]))


def row(value):
    return row_of("row 1", given(value) if isinstance(value, str) else value)


def targets(encoder, value):
    example = encoder.example(encoder.conversation(row(value)))
    return example and re.findall(r"(?s)\[\[(.*?)<\|im_end\|>\]\]", encoder.show(example))


def remarks(encoder, value):
    read = row(value)
    encoder.example(encoder.conversation(read))
    return read.remarks()


def chats(path):
    return [shapes.conversation(one).messages for one in rows.read([str(path)], shapes.COLUMNS)]


@pytest.mark.parametrize("switch", [{"loss": False}, {"weight": 0}, {"train": False}, {"training": "false"}], ids=str)
def test_a_turn_that_is_switched_off_is_no_target(encoder, switch):
    turns = messages("2 + 2?", "5", "Check again.", "4")
    turns[1] |= switch
    assert targets(encoder, turns) == targets(encoder, "loss-false-message") == ["4"]
    assert not remarks(encoder, turns)


def test_the_answer_beside_a_conversation_is_trained(encoder):
    assert targets(encoder, "sft-on-preference-rows") == ["A pike."]
    assert remarks(encoder, "sft-on-preference-rows") == {"with an unused column 'rejected'"}
    assert targets(encoder, {"messages": messages("Q"), "completion": "A"}) == ["A"]
    assert targets(encoder, {"chosen": messages("Q", "A"), "rejected": messages("Q", "B")}) == ["A"]


@pytest.mark.parametrize(
    ("name", "prompt", "answers"),
    [
        (
            "dpo-system-column",
            [{"role": "system", "content": "Answer in French."}, *messages("Say thanks.")],
            ["Merci.", "Thanks."],
        ),
        ("dpo-messages-hold-the-answer", messages("Name a river."), ["The Loire.", "The Alps."]),
        ("dpo-openai-preference-file", messages("Name a planet."), ["Mars.", "The Moon."]),
    ],
)
def test_both_sides_of_a_pair_have_the_whole_prompt_and_no_more(name, prompt, answers):
    read = row(name)
    sides = sides_of(read)
    assert [side.messages for side in sides] == [[*prompt, {"role": "assistant", "content": a}] for a in answers]
    assert [side.first_trained for side in sides] == [len(prompt)] * 2 and not read.remarks()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("problem-split-over-columns", {"with an unused column 'body'"}),
        ({"instruction": "I", "prompt": "P", "output": "A"}, {"with an unused column 'prompt'"}),
        ({"question": "Q", "choices": ["a", "b"], "answer": "A", "id": ""}, {"with an unused column 'choices'"}),
        (
            [*messages("Q"), {"role": "assistant", "content": "A", "mood": 3}],
            {"with an unused key 'mood' in a message"},
        ),
        (messages("Q", "A", "And?"), {"with messages after the last trained answer, which are left out"}),
        ([{"role": "user", "content": "Q", "name": "Ada"}, *messages("Q", "A")[1:]], {"leaves out a speaker's name"}),
    ],
)
def test_what_is_not_used_is_named(encoder, value, expected):
    assert {remark.removeprefix("in which the chat template ") for remark in remarks(encoder, value)} == expected


CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}, "arguments": {"a": 1}}]}
CALLED = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
RESULT, REPLY = {"role": "tool", "content": "4"}, {"role": "assistant", "content": "A"}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"messages": messages("Q", "A", "R", "B"), "completion": "B"}, ["A", "B"]),
        ({"messages": [*messages("Q"), CALL, RESULT], "answer": "4"}, [CALLED]),
        ({"messages": messages("Q", "A", "Thanks."), "answer": "4"}, ["A"]),
        ({"messages": messages("Q", "A", "R"), "response": "B"}, ["B"]),
        ({"messages": messages("Q", "A"), "chosen": True, "completion": 0.8, "audio": False}, ["A"]),
        ({"prompt": messages("Q", "A"), "completion": messages("R", "B")}, ["B"]),
        ({"instruction": "Is it?", "output": "No.", "label": "False"}, ["No."]),
        ({"question": "Q", "answer": {"text": ["A"], "answer_start": [1]}}, ["A"]),
        ({"question": "Q", "answer": json.dumps(messages("R", "B"))}, [json.dumps(messages("R", "B"))]),
        (messages("Q", [{"type": "reasoning", "content": "T"}, {"type": "text", "text": "A"}]), ["<think>T</think>A"]),
        ([*messages("Q"), REPLY | {"reasoning": "<think>\nT\n</think>"}], ["<think>T</think>A"]),
        ([*messages("Q"), REPLY | {"reasoning": "off", "thinking": True}], ["A"]),
        ({"messages": messages("Q", "A"), "tools": [{"type": "function", "function": '{"name": "f"}'}]}, ["A"]),
    ],
)
def test_what_stands_beside_an_answer_does_not_replace_it(encoder, value, expected):
    assert targets(encoder, value) == expected


def test_a_call_that_ends_a_prompt_stays_before_its_result():
    prompt, rest = [*messages("Q"), CALL], [RESULT, REPLY]
    chat = shapes.conversation(row({"prompt": prompt, "completion": rest}))
    chosen, _ = sides_of(row({"prompt": prompt, "chosen": rest, "rejected": [RESULT, REPLY | {"content": "B"}]}))
    assert chat.messages == chosen.messages == shapes.conversation(row(prompt + rest)).messages


@pytest.mark.parametrize("part", [{"toolUse": {"name": "f"}}, {"inline_data": {"data": "iVBOR"}}, {"type": "refusal"}])
def test_a_part_of_an_unknown_kind_is_refused(part):
    with pytest.raises(UserError, match="row 1: has a part"):
        shapes.conversation(row(messages("Q", [part])))


def test_a_pair_keeps_its_prompt_and_tools_or_is_counted():
    chosen, _ = sides_of(row({"prompt": "Q", "chosen": "Human: hi\n\nAssistant: hello", "rejected": "No."}))
    assert chosen.messages == messages("Q", "Human: hi\n\nAssistant: hello")
    assert sides_of(row(given("dpo-openai-preference-file") | {"tools": TIDE}))[0].tools == TIDE
    apart = row({"chosen": messages("Q", "A"), "rejected": messages("R", "B")})
    sides_of(apart)
    assert apart.remarks() == {"whose sides have different prompts"}


def test_a_rows_pictures_go_with_its_chat_in_every_recipe_and_other_media_are_refused():
    for read in (shapes.conversation, shapes.prompt):
        assert read(row("images-column")).pictures == ["door.jpg"]
    pair = {"prompt": "Q", "chosen": "A", "rejected": "B", "image": {"path": "a.png"}}
    assert [side.pictures for side in sides_of(row(pair))] == [[{"path": "a.png"}]] * 2
    with pytest.raises(UserError, match="row 1: has the column 'video'"):
        sides_of(row(pair | {"video": "a.mp4"}))


@pytest.mark.parametrize("name", ["bare-tool-schemas", "openai-functions-column", "swift-tool-call-role"])
def test_tool_use_in_other_spellings_is_read_as_its_plain_twin(name):
    port, time = ("Cork", "09:40") if "openai" in name else ("Brest", "14:05")
    read = row(name)
    chat = shapes.conversation(read)
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
    assert chat.tools == TIDE and not read.remarks()
    assert [{key: value for key, value in message.items() if key != "name"} for message in chat.messages[1:]] == [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": time},
        {"role": "assistant", "content": f"At {time}."},
    ]


def test_parts_with_a_value_and_a_result_that_is_an_object():
    assert shapes.conversation(row("value-parts")).messages == messages("Name a tree.", "An elm.")
    for text in ('{"port": "Büsum", "metres": 3}', '[{"text": "a"}, {"text": "b"}]', '{"image_url": "a.png"}'):
        turns = [*messages("Q"), {"role": "tool", "content": json.loads(text)}]
        assert shapes.conversation(row(turns)).messages[1]["content"] == text


def test_a_call_from_parquet_has_no_nulls_from_another_tools_keys():
    arguments = [
        turns[1]["tool_calls"][0]["function"]["arguments"]
        for turns in chats(INPUTS / "parquet-null-tool-arguments.parquet")
    ]
    assert arguments[0] == {"port": "Brest"} and all(None not in one.values() for one in arguments)


@pytest.mark.parametrize(
    "text",
    [
        '{"from":"Alice","value":10}',
        '[{"role": "nurse", "text": "x"}]',
        '{"type": "text"}',
        '{"from": "bot", "value": 10}',
        '{"from": "user", "text": "hi", "to": "Bob"}',
        "{'role': 'user', 'id': 3}",
    ],
)
def test_json_in_a_prompt_or_completion_stays_text(text):
    assert shapes.conversation(row({"prompt": text, "completion": text})).messages == messages(text, text)


@pytest.mark.parametrize("columns", [["messages"], ["prompt", "completion"], ["text"]])
def test_messages_as_python_prints_them_are_refused(tmp_path, columns):
    pandas.DataFrame({name: [messages("Q", "A")] for name in columns}).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(UserError, match="line 2: holds messages as Python prints them"):
        chats(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([Decimal("2.00"), Decimal("0.50")], ["2", "0.5"]),
        ([datetime.date(2020, 1, 2), None], ["2020-01-02", ""]),
        ([2, None], ["2", ""]),
        ([2.0, float("nan")], ["2", ""]),  # as pandas saves integers with a gap
        ([b"two", b"\xc3\xbc"], ["two", "ü"]),
    ],
)
def test_a_tables_cells_are_written_as_people_would(tmp_path, column, expected):
    pyarrow.parquet.write_table(pyarrow.table({"question": ["Q", "Q"], "answer": column}), tmp_path / "a.parquet")
    assert [turns[1]["content"] for turns in chats(tmp_path / "a.parquet")] == expected


def test_ids_with_labels_are_trained_as_they_are(encoder):
    value = {"input_ids": [5, 6, 7, 8, 0], "labels": [-100, -100, 7, 8, -100], "attention_mask": [1, 1, 1, 1, 0]}
    ((ids, is_target),) = encoder.example(encoder.conversation(row(value))).branches
    assert (ids.tolist(), is_target.tolist()) == ([5, 6, 7, 8], [False, False, True, True])
    for change, message in (
        ({"labels": [6, 7, 8, 0, -100]}, "do not shift"),
        ({"input_ids": [999, 6, 7, 8, 0]}, "outside"),
    ):
        with pytest.raises(UserError, match=message):
            encoder.example(encoder.conversation(row(value | change)))


def test_the_rows_that_the_manual_shows_are_read(encoder):
    manual = (INPUTS.parents[1] / "docs" / "data.md").read_text()
    values = [json.loads(text) for text in re.findall(r"\| `([{\[].*[}\]])` \|", manual)]
    assert len(values) >= 12
    for value in values:
        read = row(value)
        is_pair = re.search("chosen|output_1|preferred_output", str(value))
        examples = [encoder.example(chat) for chat in (sides_of(read) if is_pair else [shapes.conversation(read)])]
        assert all(examples) and encoder.accepts(read) and not any("unused" in remark for remark in read.remarks()), (
            value
        )
