import pytest
import torch
from transformers import AutoModelForCausalLM

from common import Sampler
from helpers import tiny
from helpers.cases import start
from helpers.runs import assert_same_gradients, assert_same_log, column, gradients, jsonl, log, run, weights
from onepan.errors import UserError
from onepan.model import head
from recipes import one_shot_em


@pytest.fixture
def flags(saved, tmp_path):
    data = jsonl(tmp_path / "one.jsonl", [{"problem": "What is 1 + 1?"}])
    return dict(model=saved(), data=data, out=tmp_path / "out", max_new_tokens=8, global_batch=6, max_steps=1)


def test_the_gradient_equals_that_of_full_logits(flags, monkeypatch):
    drawn, sample = [], Sampler.sample

    def recorded(sampler, prompts, keys):
        drawn.extend(zip(prompts, found := sample(sampler, prompts, keys)))
        return found

    monkeypatch.setattr(Sampler, "sample", recorded)
    run("one_shot_em", **flags, sample_temp=2, max_grad_norm=0, micro_batch_size=2)
    lm = tiny.model()
    logits = torch.cat([lm(torch.tensor([prompt + s.ids])).logits[0, len(prompt) - 1 : -1] for prompt, s in drawn])
    loss = torch.distributions.Categorical(logits=logits / 0.5).entropy().mean()
    loss.backward()
    assert len({tuple(s.ids) for _, s in drawn}) == 6 and column(flags["out"], "loss") == pytest.approx(
        [loss.item()], rel=1e-5
    )
    assert_same_gradients(gradients(flags["out"]), lm, rel=2e-5)


def test_the_published_command_lowers_entropy_and_leaves_loadable_steps(flags, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "--model_name tiny --effective_batch 8 --micro_batch_size auto --temperature 0.5 --sample_temp 0.5"
    line += " --log_steps 1 --learning_rate 1e-2 --save_steps 5 --max_steps 10 --run_name r --wandb_project p"
    line += " --wandb_name n --seed 15"
    run("one_shot_em", *line.split(), model_path=saved(sharp=1.0), train_data=flags["data"], max_new_tokens=8)
    out = tmp_path / "checkpoints" / "tiny" / "r"
    losses = column(out, "loss")
    assert losses[-1] < 0.5 * losses[0]
    early, late = (AutoModelForCausalLM.from_pretrained(out / f"step-{n}").lm_head.weight for n in (5, 10))
    assert torch.equal(late, weights(out)["lm_head.weight"]) and not torch.equal(early, late)


def test_auto_finds_a_size_that_fits(saved, monkeypatch):
    engine, sizes = start(saved()), []

    def entropy(logits, _):
        return head.entropy(logits)

    for free in (2e6, 8e6):
        monkeypatch.setattr(one_shot_em, "free_bytes", lambda _, free=free: free)
        sizes.append(one_shot_em.samples_that_fit(engine, 20, 50, 64, entropy, engine.cfg))
        assert 0.3 * free < one_shot_em.pass_bytes(engine, 20, 50, sizes[-1], entropy, engine.cfg) < free
    assert 1 < sizes[0] < sizes[1] < 64


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_auto_leaves_the_result_alone(ranks, flags, engine, tmp_path):
    run("one_shot_em", **flags | dict(max_steps=2))
    ranks.run("one_shot_em", **flags | dict(max_steps=2, out=tmp_path / "auto"), micro_batch_size="auto", engine=engine)
    assert_same_log(flags["out"], tmp_path / "auto")


def test_avg_pass_and_greedy_accuracy(flags, tmp_path, monkeypatch):
    """The first prompt is answered right 3 times in 4, the second only when greedy, and the third never."""
    sample, tokenizer = Sampler.sample, tiny.tokenizer()

    def scripted(sampler, prompts, keys=None, greedy=False):
        found = sample(sampler, prompts, keys, greedy)
        for n, prompt in enumerate(prompts):
            text = tokenizer.decode(prompt)
            is_right = ("one" in text and (greedy or keys[n][-1] > 0)) or ("two" in text and greedy)
            found[n] = found[n]._replace(ids=tokenizer.encode("#### 7" if is_right else "#### 8"))
        return found

    monkeypatch.setattr(Sampler, "sample", scripted)
    held_out = jsonl(tmp_path / "b.jsonl", [{"problem": word, "answer": "7"} for word in ("one", "two", "six")])
    run("one_shot_em", **flags, eval_data=held_out, eval_samples=4)
    (found,) = log(flags["out"], "final_eval")
    assert [found[name] for name in ("avg@4", "pass@4", "greedy_accuracy")] == pytest.approx([1 / 4, 1 / 3, 2 / 3])
    with pytest.raises(UserError, match="--eval-samples needs held-out prompts"):
        run("one_shot_em", **flags | dict(out=tmp_path / "b"), eval_samples=4)
