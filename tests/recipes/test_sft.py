import io
import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_tools import ChatData, ChatFlags
from data_tools.chat.encoder import Encoder
from helpers import tiny
from helpers.cases import reworded
from helpers.chats import TAGGED, messages
from helpers.oracle import first_batch, trl_arguments
from helpers.runs import assert_same_gradients, column, gradients, jsonl, run, run_until
from onepan.errors import UserError

CHATS = [messages("Say it", "it"), messages("Say it", "no", "Why?", tiny.TEXT[:90]), messages("a", "b c d")]


@pytest.fixture
def flags(saved, pairs, tmp_path):
    return dict(model=saved(), data=pairs, out=tmp_path / "out", max_steps=1)


def test_loss_and_gradients_equal_trls(flags, tmp_path):
    import datasets
    import trl

    data = jsonl(tmp_path / "a.jsonl", [{"messages": turns} for turns in CHATS])
    run("sft", **flags | dict(data=data), max_grad_norm=0, micro_tokens=40)
    arguments = trl_arguments(trl.SFTConfig, tmp_path, assistant_only_loss=True, per_device_train_batch_size=3)
    rows = datasets.Dataset.from_list([{"messages": turns} for turns in CHATS])
    trainer = trl.SFTTrainer(
        tiny.model(), arguments, train_dataset=rows, processing_class=tiny.tokenizer(template=TAGGED)
    )
    loss = trainer.compute_loss(trainer.model.train(), first_batch(trainer))
    loss.backward()
    assert column(flags["out"], "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_same_gradients(gradients(flags["out"]), trainer.model)


def test_a_dry_run_shows_targets_and_counts_without_weights(flags, tmp_path):
    tiny.model().config.save_pretrained(tmp_path / "hollow")
    tiny.tokenizer().save_pretrained(tmp_path / "hollow")
    data = jsonl(tmp_path / "a.jsonl", [*CHATS, messages("x" * 99, "y"), messages("alone")])
    printed = run("sft", **flags | dict(model=tmp_path / "hollow", data=data), max_length=60, dry_run=True)
    assert "3 of 5 rows kept; 1 dropped: longer than --max-length; 1 dropped: no answer; 1 without the turns" in printed
    assert "assistant\n[[it<|im_end|>]]" in printed and not flags["out"].exists()
    with pytest.raises(UserError, match="no usable row among its 5"):
        run("sft", **flags | dict(data=data), max_length=5)


def test_files_mix_by_weight(flags, tmp_path):
    files = [jsonl(tmp_path / f"{n}.jsonl", [{"text": "~" * (n - 1)}] * 8) for n in (4, 10)]
    run("sft", **flags | dict(data=files), weights=[3, 1], global_batch=16)
    assert column(flags["out"], "tokens") == [12 * 4 + 4 * 10]


def test_a_changed_file_is_refused(flags, tmp_path):
    flags |= dict(data=jsonl(tmp_path / "a.jsonl", CHATS), max_steps=2)
    run_until(1, "sft", **flags)
    jsonl(flags["data"], [*CHATS[:2], messages("a", "b c e")])
    with pytest.raises(UserError, match="--data has other content"):
        run("sft", **flags)


def test_a_bad_row_stops_both_ranks_with_its_line(ranks, flags, tmp_path):
    data = jsonl(tmp_path / "a.jsonl", [*CHATS, {"nonsense": 1}, *CHATS])
    for recipe in ("sft", "seminat_fsdp"):
        with pytest.raises(UserError, match=r"a\.jsonl, line 4"):
            ranks.run(recipe, **flags | dict(data=data))


def test_a_base_model_given_a_template_learns_to_stop_and_generate_does(flags, tmp_path, monkeypatch):
    template = tmp_path / "t.jinja"
    template.write_text(tiny.CHATML.replace("im_", "turn_"))
    model = tiny.save(tmp_path / "base", tok=tiny.tokenizer(template=None), sharp=1.0)
    flags |= dict(
        model=model, data=jsonl(tmp_path / "a.jsonl", CHATS[::2]), chat_template=template, max_steps=60, lr=1e-2
    )
    run("sft", **flags)
    tokenizer, lm = AutoTokenizer.from_pretrained(flags["out"]), AutoModelForCausalLM.from_pretrained(flags["out"])
    prompt = tokenizer.apply_chat_template(messages("a"), add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(lm.generate(**prompt, max_new_tokens=20)[0]).endswith("assistant\nb c d<|turn_end|>")

    assert run("data_tools.generate", model=flags["out"], prompt="a") == "b c d\n"
    (tmp_path / "prompts.txt").write_text("a\r\nSay it\r\n")
    run("data_tools.generate", model=flags["out"], data=tmp_path / "prompts.txt", out=tmp_path / "answers.jsonl")
    lines = (tmp_path / "answers.jsonl").read_text().splitlines()
    assert [json.loads(line)["completion"] for line in lines] == ["b c d", "it"]
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n/reset\n" + "long " * 600 + "\nSay it\n"))
    _, first, refusal, second = run("data_tools.generate", model=flags["out"]).splitlines()
    assert (first, second) == ("b c d", "it") and "context" in refusal


@pytest.mark.parametrize("family", ["tied", "gpt2", "moe"])
def test_the_merged_export_equals_the_adapter(flags, saved, family, tmp_path):
    run(
        "sft",
        **flags | dict(model=saved(family)),
        eval_data=reworded(flags["data"]),
        lora_r=4,
        lr=0.02,
        lora_dropout=0.1,
        merge=True,
    )
    run("sft", **flags | dict(model=flags["out"] / "merged", out=tmp_path / "next"), eval_data=reworded(flags["data"]))
    (trained,) = column(flags["out"], "loss", "final_eval")
    assert column(tmp_path / "next", "loss", "initial_eval") == pytest.approx([trained], rel=1e-5)
    assert column(flags["out"], "loss", "initial_eval") != pytest.approx([trained], rel=1e-3)


def test_long_rows_encoded_on_threads_keep_their_order_and_counts(saved, tmp_path):
    texts = [tiny.TEXT[40 * n : 40 * n + 400 + 500 * (n % 3 == 0)].strip() for n in range(600)]
    path = jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    tokenizer = tiny.tokenizer()
    encoder = Encoder(tokenizer, max_length=330)
    data = ChatData(
        ChatFlags(model="m", data=[str(path)], out="o", eval_rows=0),
        encoder,
        lambda row: encoder.example(encoder.conversation(row)),
    )
    expected = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    assert [data[n].branches[0].ids.tolist() for n in range(600)] == [ids[:330] for ids in expected]
    assert encoder.notes["cut at --max-length"] == sum(len(ids) > 330 for ids in expected) > 100
