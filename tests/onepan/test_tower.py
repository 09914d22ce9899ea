"""Pictures on the tree and in the sampler, against Hugging Face's processor and forward."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from common import Batch, Engine, Example, Model, Sampler, SamplerFlags
from data_tools import ChatFlags, Encoder
from data_tools.rows import rows as reading
from helpers import pictures
from helpers.cases import adamw
from helpers.runs import assert_same_gradients
from onepan.errors import UserError
from onepan.images import tower
from onepan.model.patches import Features
from onepan.sampling.options import Request
from onepan.tree import sdpa
from onepan.tree.example import FIRST_PICTURE

FAMILIES = [*pictures.FAMILIES, "gemma4"]


class Case:
    def __init__(self, folder, album, **flags):
        self.cfg = ChatFlags(model=folder, data=[str(album)], out="unused", **flags)
        self.encoder, self.folder = Encoder.of(self.cfg), album.parent
        found = list(reading.read([str(album)]))
        self.rows = [row.original for row in found]
        self.prompts = [self.encoder.prompt(self.encoder.question(row)) for row in found]
        self.examples = [self.encoder.example(chat) for row in found for chat in self.encoder.sides(row)]
        self.model = Model.load(self.encoder.source, self.cfg)
        self.lm, self.processor = AutoModelForImageTextToText.from_pretrained(folder), pictures.processor_of(folder)

    def hf_logp(self, n, ids):
        return pictures.hf_logp(self.lm, self.processor, self.rows[n], self.folder, ids)

    def tower_calls(self):
        self.model.features  # noqa: B018
        calls, encode = [], self.model.tower._encode
        self.model.tower._encode = lambda processor, picture, device: (
            calls.append(picture) or encode(processor, picture, device)
        )
        return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokens_are_the_processors(seeing, album, family):
    case = Case(seeing(family), album)
    for row, prompt, example in zip(case.rows, case.prompts, case.examples[::2]):
        assert len({token for token in prompt if token >= FIRST_PICTURE}) == len(row["images"])
        expected = pictures.hf_inputs(case.processor, row, case.folder)["input_ids"][0].tolist()
        assert case.encoder.pictures().unmarked(prompt) == expected
        ids, is_target = example.branches[0]
        whole = pictures.hf_inputs(case.processor, row, case.folder, "chosen")["input_ids"][0].tolist()
        assert case.encoder.pictures().unmarked(ids.tolist()) == whole[:-1]  # without the line end after the turn
        assert ids[~is_target].tolist() == prompt


@pytest.mark.parametrize("disable", [[], ["tree"], ["head", "fused"]])
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_vl"])
def test_loss_and_gradients_are_hugging_faces(seeing, album, family, disable, caplog):
    case = Case(seeing(family), album, train_tower=True, disable=disable)
    adds_to_layers = family == "qwen3_vl"
    assert case.model.tree == ("tree" not in disable and not adds_to_layers)
    assert disable or case.model.features == Features(not adds_to_layers, True, True, not adds_to_layers)
    found = case.model(Batch.of(case.examples)).logp
    expected = torch.cat([case.hf_logp(n // 2, one.branches[0].ids) for n, one in enumerate(case.examples)])
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=5e-5)
    (found.sum() + expected.sum()).backward()
    rel = 5e-4 if family == "gemma4" else 1e-4  # there, Hugging Face's own fp32 is up to 2e-4 from its fp64
    assert any(p.grad is not None and p.grad.any() for name, p in case.lm.named_parameters() if ".vis" in name)
    assert_same_gradients({name: p.grad for name, p in case.model.base.named_parameters()}, case.lm, rel=rel)


def test_both_ways_holds_across_blocks_of_queries(seeing, album, monkeypatch):
    case = Case(seeing("gemma3"), album)
    expected = case.model(Batch.of(case.examples)).logp
    monkeypatch.setattr(sdpa, "CPU_BLOCK", 1)
    monkeypatch.setattr(sdpa, "MIN_QUERIES", 3)
    torch.testing.assert_close(case.model(Batch.of(case.examples)).logp, expected, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_shared_picture_is_encoded_once_and_is_one_prefix(seeing, album, family):
    case = Case(seeing(family), album, train_tower=True)
    calls, batch = case.tower_calls(), Batch.of(case.examples[:6])  # pictures 0, 1 and 0, with two answers each
    case.model(batch)
    assert len(calls) == len(set(calls)) == 2
    layout = batch.layout(tree=True)
    own = [np.array(prompt) >= FIRST_PICTURE for prompt in case.prompts[:2]]
    assert (layout.ids >= FIRST_PICTURE).sum() == own[0].sum() + own[1].sum()
    assert len(np.intersect1d(layout.paths[0], layout.paths[2])) <= own[0].argmax()  # equal words, another picture


def test_only_a_frozen_towers_features_are_kept_and_only_so_many(seeing, album, monkeypatch):
    for train_tower, most, count in [(False, 2**28, 4), (True, 2**28, 8), (False, 1, 8)]:
        monkeypatch.setattr(tower, "KEPT_BYTES", most)
        case = Case(seeing("gemma3"), album, train_tower=train_tower)
        calls = case.tower_calls()
        assert case.model(Batch.of(case.examples)).logp.equal(case.model(Batch.of(case.examples)).logp)
        assert len(calls) == count


@pytest.mark.parametrize("family", FAMILIES)
def test_an_episodes_next_prompt_keeps_its_pictures(seeing, album, family):
    encoder = Case(seeing(family), album).encoder
    chat = encoder.question(list(reading.read([str(album)]))[4])
    first = encoder.prompt(chat)
    chat.messages += [{"role": "assistant", "content": "It is."}, {"role": "user", "content": "Sure?"}]
    assert encoder.next_prompt(chat, first) == encoder.next_prompt(chat, [*first, 5]) == encoder.prompt(chat)


def test_writing_a_frozen_weight_of_the_tower_shows(seeing, album):
    case = Case(seeing("gemma3"), album)
    engine, batch = Engine(case.model, case.cfg, adamw), Batch.of(case.examples[:1])
    before, name = engine(batch).logp, "model.multi_modal_projector.mm_input_projection_weight"
    engine.write(name, -engine.read(name))
    case.lm.get_parameter(name).data.neg_()
    torch.testing.assert_close(engine(batch).logp, case.hf_logp(0, case.examples[0].branches[0].ids))
    assert not torch.allclose(engine(batch).logp, before)


@pytest.mark.parametrize("disable", [[], ["decoder"]])
@pytest.mark.parametrize("family", FAMILIES)
def test_samples_have_hugging_faces_probabilities(seeing, album, family, disable):
    case = Case(seeing(family), album, disable=disable)
    engine = Engine(case.model, case.cfg, adamw)
    options = dict(
        max_new_tokens=6, temperature=1.0, repetition_penalty=1.1, suppress=[case.model.tower.processor.token]
    )
    sampler, calls = Sampler(engine, SamplerFlags(sample_batch=5), **options), case.tower_calls()
    samples = sampler.sample([prompt for prompt in case.prompts for _ in range(2)])
    assert disable or len(calls) == 4
    for n, sample in enumerate(samples):
        ids = case.prompts[n // 2] + sample.ids
        output, start = pictures.hf_output(case.lm, case.processor, case.rows[n // 2], case.folder, ids)
        logp = sampler.shaped(output.logits[0, start - 1 : -1]).log_softmax(-1)
        assert sample.logp == pytest.approx(logp[range(len(logp)), sample.ids].tolist(), abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_later_turn_goes_on_after_a_picture_or_starts_again_with_another(seeing, album, family):
    case = Case(seeing(family), album)
    sampler = Sampler(Engine(case.model, case.cfg, adamw), max_new_tokens=3)
    later = [case.prompts[0] + [20, 21, 22, 23], case.prompts[0] + case.prompts[1]]

    def turns(second):
        yield Request(case.prompts[0], [0])
        return (yield Request(second, [0]))

    for found, expected in zip(sampler.start(list(map(turns, later)))(), sampler.sample(later)):
        assert found.ids == expected.ids and found.logp == pytest.approx(expected.logp, abs=1e-4)


@pytest.mark.parametrize("family", pictures.FAMILIES)
def test_a_sampled_picture_token_is_an_ordinary_token(seeing, album, family):
    found = []
    for disable in ([], ["tree"]):
        case = Case(seeing(family), album, disable=disable)
        ids = case.prompts[0] + [20, case.model.tower.processor.token, 21, 22]
        found.append(case.model(Batch.of([Example.of(ids, first_target=len(ids) - 4)])).logp)
    torch.testing.assert_close(*found, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("disable", [[], ["tree"]])
def test_half_a_picture_is_refused(seeing, album, disable):
    case = Case(seeing("gemma3"), album, disable=disable)
    end = np.flatnonzero(np.array(case.prompts[0]) >= FIRST_PICTURE)[4]
    with pytest.raises(UserError, match="a picture of 9 tokens has been cut"):
        case.model(Batch.of([Example.of([*case.prompts[0][:end], 20], first_target=end)]))
