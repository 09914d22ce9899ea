"""Making tokenizers and models, and moving a model to another tokenizer."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_tools import init_model, swap_tokenizer
from data_tools.chat import shapes
from data_tools.rows.row import row_of
from helpers import tiny
from helpers.chats import messages
from helpers.runs import jsonl, run
from launch.experiments import toy_data
from onepan.errors import UserError
from onepan.weights import vocab


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "a.txt").write_text(tiny.TEXT[:20000] + " 1234" * 500)
    run("data_tools.train_tokenizer", data=folder / "a.txt", vocab_size=350, out=folder / "out")
    return folder / "out"


def test_a_trained_tokenizer(trained):
    tokenizer, text = AutoTokenizer.from_pretrained(trained), "naïve 日本\t <think>1234</think> , isn't"
    assert len(tokenizer) == 350 and tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    assert tokenizer.tokenize("<think>12</think><answer>") == ["<think>", "1", "2", "</think>", "<answer>"]
    assert tokenizer.apply_chat_template(messages("a", "b"), tokenize=False) == "<|user|>a<|end|><|assistant|>b<|end|>"


def test_the_published_sizes(trained):
    tokenizer, counts = AutoTokenizer.from_pretrained(trained), []
    for preset in ("moe", "student"):
        with torch.device("meta"):
            config = init_model.model_config(init_model.Config(tokenizer="t", out="o", preset=preset), tokenizer)
            counts.append(AutoModelForCausalLM.from_config(config).num_parameters())
    moe = 24 * (2 * 768 * (768 + 256) + 2 * 768) + 3 * 768 * 2048 + 23 * (9 * 3 * 768 * 1024 + 8 * 768 + 8)
    student = 4 * (2 * 512 * (512 + 128) + 2 * 512 + 3 * 512 * 1024)
    assert counts == [moe + 768 * (2 * 350 + 1), student + 512 * (2 * 350 + 1)]


def test_a_fresh_model_learns_both_modes_and_obeys_a_thinking_budget(trained, tmp_path):
    run("data_tools.init_model", tokenizer=trained, preset="tiny-moe", width=32, layers=2, out=tmp_path / "fresh")
    replies = {
        "a /think": "<think>123456</think><answer>7</answer>",
        "a /no think": "<think></think><answer>7</answer>",
    }
    data = jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": reply} for prompt, reply in replies.items()])
    run("sft", model=tmp_path / "fresh", data=data, out=tmp_path / "sft", max_steps=120, lr=1e-2, balance_coef=0)
    ask = dict(model=tmp_path / "sft", prompt="a", max_new_tokens=20)
    assert [run("data_tools.generate", flag, **ask).strip() for flag in ("--think", "--no-think")] == list(
        replies.values()
    )
    assert run("data_tools.generate", "--think", **ask, thinking_budget=2).startswith("<think>12</think>")
    assert run("data_tools.generate", "--think", **ask, thinking_budget=9).strip() == replies["a /think"]
    with pytest.raises(UserError, match="already exists"):
        run("data_tools.init_model", tokenizer=trained, out=tmp_path / "sft")


def swapped(tmp_path, model, tokenizer, **flags):
    if not isinstance(tokenizer, str):
        tokenizer.save_pretrained(tmp_path / "tok")
        tokenizer = tmp_path / "tok"
    run("data_tools.swap_tokenizer", model=model, tokenizer=tokenizer, out=tmp_path / "out", **flags)
    return AutoModelForCausalLM.from_pretrained(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("method", ["mean", "omp"])
@pytest.mark.parametrize("sentencepiece", [False, True])
def test_swapping_to_the_same_tokenizer_changes_no_logit(method, sentencepiece, tmp_path):
    model = tiny.save(tmp_path / "model", tok=tiny.tokenizer(500, sentencepiece=sentencepiece), vocab_size=512)
    ids = torch.arange(500)[None]
    assert torch.equal(
        swapped(tmp_path, model, model, method=method)[0](ids).logits, tiny.model(vocab_size=512)(ids).logits
    )


@pytest.mark.parametrize(
    ("family", "old_sp", "new_sp"), [("tied", False, False), ("phi", False, True), ("llama", True, False)]
)
def test_shared_rows_are_copied_by_bytes_and_new_ones_are_means(family, old_sp, new_sp, tmp_path):
    old, before = tiny.tokenizer(sentencepiece=old_sp), tiny.model(family)
    lm, new = swapped(tmp_path, tiny.save(tmp_path / "model", family, old), tiny.tokenizer(600, sentencepiece=new_sp))
    old_bytes, new_bytes = vocab.token_bytes(old), vocab.token_bytes(new)
    assert (lm.lm_head.weight is lm.get_input_embeddings().weight) == (family == "tied") and lm.config.vocab_size == 600
    fresh = [text for text in new_bytes if text not in old_bytes and text.startswith(b" ") and text[1:].isalpha()]
    assert len(fresh) > 20
    for text in [b"\xe6", b" the", *fresh]:
        pieces = [old_bytes.index(text)] if text == b"\xe6" else old.encode(text.decode())
        for name in ["model.embed_tokens.weight", "lm_head.weight"] + ["lm_head.bias"] * (family == "phi"):
            torch.testing.assert_close(
                lm.state_dict()[name][new_bytes.index(text)], before.state_dict()[name][pieces].mean(0)
            )


def test_special_tokens_go_by_role_and_the_template_follows(trained, tmp_path):
    old = tiny.tokenizer(bos=True, template="{{ bos_token }}" + tiny.CHATML)
    old.eos_token = "<|im_end|>"
    lm, new = swapped(tmp_path, tiny.save(tmp_path / "model", tok=old, eos_token_id=3, bos_token_id=1), str(trained))
    assert new.apply_chat_template(messages("a"), tokenize=False) == "<s><|im_start|>user\na<|endoftext|>\n"
    assert lm.config.eos_token_id == lm.generation_config.eos_token_id == new.eos_token_id
    assert new.encode("a")[0] == new.bos_token_id == lm.config.bos_token_id
    moved = new.convert_tokens_to_ids(["<s>", "<|im_start|>", "<|endoftext|>"])
    assert torch.equal(lm.lm_head.weight[moved], tiny.model().lm_head.weight[1:4])


def test_matching_pursuit_equals_the_textbook_loop():
    torch.manual_seed(0)
    atoms, targets = torch.randn(200, 24) * torch.rand(200, 1), torch.randn(5, 24)
    for target, picks, weights in zip(targets, *swap_tokenizer.matching_pursuit(targets, atoms, 8, torch.float32)):
        chosen, residual = [], target
        for _ in range(8):
            chosen.append(int(((atoms @ residual).abs() / atoms.norm(dim=1)).argmax()))
            fit = torch.linalg.lstsq(atoms[chosen].T, target).solution
            residual = target - fit @ atoms[chosen]
        assert picks.tolist() == chosen and weights.tolist() == pytest.approx(fit.tolist(), rel=1e-3)


def test_omp_recovers_rows_that_are_a_linear_image_of_the_donors(tmp_path):
    donor, lm, turn = tiny.model("tied", vocab_size=600), tiny.model("tied"), torch.randn(32, 32)
    truth = donor.lm_head.weight.detach() @ turn
    lm.lm_head.weight.data = truth[:400].clone()  # the small vocabulary is the start of the large one
    lm.save_pretrained(tiny.save(tmp_path / "model", "tied"))
    folder = tiny.save(tmp_path / "donor", "tied", tiny.tokenizer(600), vocab_size=600)
    torch.testing.assert_close(
        swapped(tmp_path, tmp_path / "model", folder, method="omp")[0].lm_head.weight, truth, atol=1e-2, rtol=1e-2
    )


def test_toy_data_keeps_its_held_out_questions_to_itself(tmp_path):
    assert toy_data.in_words(907_015) == "nine hundred seven thousand fifteen"
    run(toy_data, task="arithmetic", out=tmp_path)
    seen = "".join(path.read_text() for path in tmp_path.glob("*.jsonl") if ".eval" not in path.name)
    for line in (tmp_path / "rl.eval.jsonl").read_text().splitlines()[::10]:
        row = json.loads(line)
        a, b = row["prompt"][8:-1].split("+")
        assert int(a) + int(b) == int(row["answer"]) and f"{a}+{b}" not in seen and f"{b}+{a}" not in seen


@pytest.mark.parametrize(
    ("row", "kept"),
    [
        (dict(id=7, question="Q", answer="A"), dict(id=7, question="Q", answer="A", prompt="Q")),
        (dict(Prompt="Q", completion="old", tags=["x"]), dict(prompt="Q", original_completion="old", tags=["x"])),
        (
            dict(prompt="Q", completion="old", original_completion="gold"),
            dict(prompt="Q", original_original_completion="old", original_completion="gold"),
        ),
        (dict(question="Q", context="C"), dict(question="Q", context="C")),
        (dict(prompt=[dict(role="system", content="S"), dict(role="user", content="Q")]), None),
    ],
)
def test_generate_keeps_a_rows_columns_and_its_output_reads_as_the_same_prompt(saved, row, kept, tmp_path):
    data, out = jsonl(tmp_path / "rows.jsonl", [row]), tmp_path / "out.jsonl"
    run("data_tools.generate", model=saved(), data=data, max_new_tokens=3, out=out)
    written = json.loads(out.read_text())
    assert json.loads(run("data_tools.generate", model=saved(), data=data, max_new_tokens=3)) == written
    with pytest.raises(UserError, match="would hold JSON lines"):
        run("data_tools.generate", model=saved(), data=data, out=tmp_path / "out.csv")
    assert written == (kept or row) | dict(completion=written["completion"]) and written["completion"] != "old"
    assert shapes.prompt(row_of("", written)).messages == shapes.prompt(row_of("", row)).messages
