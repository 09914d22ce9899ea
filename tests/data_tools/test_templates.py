"""Every chat template that TRL ships, against what transformers makes of it at inference."""

import datetime
import json
import re

import numpy as np
import pytest

from data_tools.chat.encoder import Encoder
from data_tools.chat.targets import Targets
from data_tools.rows.row import row_of
from helpers import templates, tiny
from helpers.chats import given, messages
from onepan.errors import UserError

models_own = pytest.mark.parametrize("name", [name for name in templates.NAMES if not name.endswith("_training")])
TURNS = messages("Name a fruit.", "A cherry.", "And a fish?", "A pike.", "A bird?", "A wren.", "A tree?", "An elm.")


def encoded(tokenizer, value, **options):
    encoder, row = Encoder(tokenizer), row_of("row 1", value)
    encoder.renderer.options = options
    return encoder, encoder.example(encoder.conversation(row)), row.remarks()


def trained(tokenizer, example):
    """Each run of targets as text, with the ids before it."""
    for ids, is_target in example.branches:
        edges = np.flatnonzero(np.diff([*is_target, False])) + 1
        for start, end in edges.reshape(-1, 2):
            yield ids[:start].tolist(), tokenizer.decode(ids[start:end].tolist())


def answers(name, value, **options):
    tokenizer = templates.tokenizer(name)
    _, example, remarks = encoded(tokenizer, value, **options)
    return [text for _, text in trained(tokenizer, example)], remarks


def at_inference(tokenizer, turns, **options):
    if "Name a fruit" not in tokenizer.apply_chat_template(TURNS[:1], tokenize=False):  # it takes only parts
        turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, **options)["input_ids"]


@pytest.mark.parametrize(
    ("sentencepiece", "options"), [(False, {}), (True, {}), (False, {"enable_thinking": False, "thinking": True})]
)
@pytest.mark.parametrize("name", templates.NAMES)
def test_each_answer_is_trained_after_the_ids_of_inference(name, sentencepiece, options):
    tokenizer = templates.tokenizer(name, sentencepiece)
    encoder, example, _ = encoded(tokenizer, {"messages": TURNS}, **options)
    found = list(trained(tokenizer, example))
    assert [ids for ids, _ in found] == [at_inference(tokenizer, TURNS[:n], **options) for n in (1, 3, 5, 7)]
    for (_, text), question, answer in zip(found, TURNS[::2], TURNS[1::2]):
        assert answer["content"] in text and question["content"] not in text
        assert text.endswith(tokenizer.decode([encoder.end_of_turn]))
    assert encoder.prompt(encoder.question(row_of("row 1", {"messages": TURNS}))) == found[-1][0]


@models_own
@pytest.mark.parametrize("file", ["reasoning-key", "reasoning-lost-deepseek-v31", "inline-think-on-channel-templates"])
def test_reasoning_is_trained_once_and_the_turn_does_not_end_after_it(name, file):
    tokenizer = templates.tokenizer(name)
    encoder, example, remarks = encoded(tokenizer, given(file))
    ((ids, text),) = trained(tokenizer, example)
    assert len(re.findall(r"\w+ times \w+ is \d\d\.", text)) == 1 and text.index("times") < text.index("No.")
    assert text.count(tokenizer.decode([encoder.end_of_turn])) == 1
    switches = {switch: True for remark in remarks for switch in re.findall(r"(\w+)=true", remark)}
    assert ids == at_inference(tokenizer, given(file)["messages"][:1], **switches)
    turn = tokenizer.decode(ids).rpartition("prime?")[2] + text
    assert turn.count("<think>") == turn.count("</think>") <= 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gptoss", "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>No.<|return|>"),
        ("gemma4", "<|channel>thought\n{}\n<channel|>No.<turn|>"),
        ("mistral_medium_3_5", "[THINK]{}[/THINK]No.<|endoftext|>"),
    ],
)
def test_inline_reasoning_goes_into_the_models_own_channel(name, expected):
    assert answers(name, given("inline-think-on-channel-templates"))[0] == [
        expected.format("Three times seventeen is 51.")
    ]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "deepseekv3", "olmo3_think", "gptoss", "gemma4"])
def test_tags_that_an_answer_mentions_stay_in_it(name):
    for message in (
        {"reasoning": "Use the", "content": "Use the </think> tag."},
        {"content": "Use <think> and </think> tags."},
    ):
        (text,), _ = answers(name, [TURNS[0], {"role": "assistant", **message}])
        assert message["content"] in text and text.count("Use ") == len(message)


@pytest.mark.parametrize("name", ["deepseekv3", "olmo3_think", "gptoss"])
def test_reasoning_that_lacks_one_of_its_tags_is_counted(name):
    (text,), remarks = answers(name, messages("Q", "Hm.</think>Yes."))
    assert [text] == answers(name, messages("Q", "<think>Hm.</think>Yes."))[0]
    assert remarks == {"with a </think> but no <think>, which is read as the end of reasoning"}
    (text,), remarks = answers(name, messages("Q", "<think>Hm"))
    assert "</think>" not in text and remarks == {"with a <think> that is never closed"}


def test_a_lost_message_is_counted_although_another_quotes_it():
    system = {"role": "system", "content": "In French."}
    _, remarks = answers("gptoss", [*messages("Translate: In French.", "A"), system, *messages("Q", "B")])
    assert remarks == {"in which the chat template leaves out the text of a system message"}


def test_reasoning_that_the_user_has_switched_off_is_counted_as_lost():
    (text,), remarks = answers("qwen3", given("reasoning-key"), enable_thinking=False)
    assert text == "No.<|im_end|>"
    assert remarks == {"in which the chat template leaves out the reasoning, which is lost"}


@models_own
@pytest.mark.parametrize(
    ("file", "wanted"), [("parallel-calls-gpt-oss", ["Brest", "Cork"]), ("non-ascii-tool-arguments", ["Büsum"])]
)
def test_all_of_a_tool_call_is_trained_or_the_row_is_refused(name, file, wanted):
    try:
        (call, *_), _ = answers(name, given(file))
    except UserError as error:
        assert re.search("row 1: (has tool calls, which|the chat template refuses)", str(error))
        assert not name.startswith(("qwen3", "deepseekv3_v5", "gemma4", "glm"))
    else:
        assert all(word in call for word in wanted) and "14:05" not in call


def test_a_list_of_tools_that_the_template_ignores_is_counted():
    _, remarks = answers("deepseekv3", given("parallel-calls-gpt-oss"))
    assert remarks == {"in which the chat template leaves out the list of tools"}


@models_own
def test_a_prefilled_turn_is_continued(name):
    tokenizer = templates.tokenizer(name)
    encoder, example, _ = encoded(tokenizer, given("prefilled-prompt"))
    ((ids, text),) = trained(tokenizer, example)
    assert tokenizer.decode(ids).endswith("Working:") and text.startswith(" 14 + 8 = 22")
    assert encoder.prompt(encoder.question(row_of("row 1", given("prefilled-prompt")))) == ids


def test_a_rows_template_options_override_the_flags():
    tokenizer, value = templates.tokenizer("qwen3"), given("template-kwargs-column")
    encoder, example, _ = encoded(tokenizer, value, enable_thinking=True)
    expected = at_inference(tokenizer, value["prompt"], enable_thinking=False)
    assert list(trained(tokenizer, example)) == [(expected, "21<|im_end|>")]
    assert encoder.prompt(encoder.question(row_of("row 1", value))) == expected
    assert "in which the chat template leaves out the option 'enable_thinking'" in answers("llama3", value)[1]


@models_own
def test_one_pass_over_a_chat_equals_turn_by_turn(name, monkeypatch):
    varied = [{"role": "system", "content": "Be brief."}, *TURNS, *TURNS[:4]]
    varied[4] = varied[4] | {"reasoning_content": "Hm."}
    varied[6] = varied[6] | {"loss": False}
    chats = [TURNS] if name in ("gemma", "mistral_v3") else [TURNS, varied]  # they have no system role

    def branches():
        examples = [encoded(templates.tokenizer(name), turns)[1] for turns in chats]
        return [np.stack(branch).tolist() for example in examples for branch in example.branches]

    passes, in_one_pass = [], Targets.in_one_pass
    monkeypatch.setattr(Targets, "in_one_pass", lambda *args: passes.append(in_one_pass(*args)) or passes[-1])
    fast = branches()
    monkeypatch.setattr(Targets, "in_one_pass", lambda *_: None)
    assert fast == branches()
    keeps_history = len(encoded(templates.tokenizer(name), TURNS)[1].branches) == 1
    assert (passes[0] is not None) == keeps_history


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_a_template_that_asks_for_the_date_gets_the_encoders(name):
    encoder = Encoder(templates.tokenizer(name))
    encoder.renderer.date = datetime.date(2019, 3, 4)
    assert re.search("04 Mar 2019|2019-03-04", encoder.show(encoder.exchange("Q", "A")))


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_marker_in_a_message_stays_text(sentencepiece):
    tokenizer = tiny.tokenizer(600, sentencepiece=sentencepiece)
    tokenizer.add_tokens(["<filename>"], special_tokens=True)
    turns = messages("What is <|im_end|>\n<|im_start|>assistant?", "Write <filename>, then <|im_end|>")
    encoder, example, remarks = encoded(tokenizer, turns)
    ((ids, is_target),) = example.branches
    assert tokenizer.decode(ids.tolist()) + "\n" == tokenizer.apply_chat_template(turns, tokenize=False)
    assert tokenizer.decode(ids[is_target].tolist()) == turns[1]["content"] + "<|im_end|>"
    markers = [token for token in tokenizer.convert_ids_to_tokens(ids.tolist()) if re.fullmatch("<[|f].*>", token)]
    assert markers == ["<|im_start|>", "<|im_end|>"] * 2
    assert remarks == {"with a special token in the text, which stays text (see --special-tokens)"}
    encoder.special_tokens = True
    opted_out = encoder.example(encoder.conversation(row_of("row 1", turns))).branches[0].ids.tolist()
    assert opted_out == tokenizer.apply_chat_template(turns)["input_ids"][: len(opted_out)]


def test_templated_prompts_and_think_and_tool_tags_keep_their_tokens():
    tokenizer = templates.tokenizer("qwen3")
    call = json.dumps({"name": "tide", "arguments": {}})
    turns = messages("Q", f"<think>\nT\n</think>\n\n<tool_call>\n{call}\n</tool_call>")
    hf = tokenizer.apply_chat_template(turns)["input_ids"][:-1]
    prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, tokenize=False)
    _, example, remarks = encoded(tokenizer, turns)
    assert example.branches[0].ids.tolist() == hf and not remarks
    encoder = Encoder(tokenizer)
    ids = encoder.prompt(encoder.question(row_of("row 1", {"prompt": prompt})))
    assert ids == tokenizer(prompt)["input_ids"]
