"""Independent answers: the Hugging Face model's forward, one row at a time, and TRL."""

import copy

import numpy as np
import torch
import torch.nn.functional as F

import onepan
from common import Example, Model
from helpers import tiny
from onepan.model.patches import Features
from onepan.tree.example import Branch

CPU = torch.device("cpu")


def random_examples(seed, count=9, longest=30):
    """Shared prefixes, duplicates, and rows inside other rows, with any pattern of targets."""
    random, rows = np.random.RandomState(seed), []
    for _ in range(count):
        old = rows[random.randint(len(rows))] if rows else np.empty(0, int)
        prefix = old[: random.randint(len(old) + 1)]
        fresh = random.randint(0, tiny.VOCAB, random.randint(1, longest))
        choices = [fresh, old, prefix, np.concatenate([prefix, fresh]), np.concatenate([old, fresh[:2]])]
        row = choices[random.randint(5)]
        rows.append(row if len(row) else fresh)
    branches = [Branch(row, (random.rand(len(row)) < 0.6) & (np.arange(len(row)) > 0)) for row in rows]
    return [Example(branches[:2]), *(Example([b]) for b in branches[2:])]


def hf_logp(lm, branches):
    parts = []
    for ids, is_target in branches:
        ids = torch.as_tensor(ids)
        logits = lm(input_ids=ids[None], use_cache=False).logits[0, :-1]
        parts.append(-F.cross_entropy(logits, ids[1:], reduction="none")[torch.as_tensor(is_target[1:])])
    return torch.cat(parts)


def checked(lm):
    """A copy under onepan, with the features that the start-up check allows."""
    model = Model(copy.deepcopy(lm))
    model.use(Features.without(model.unsupported()))
    return model


def trl_arguments(config, folder, **options):
    shared = dict(use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False, disable_tqdm=True)
    return config(output_dir=str(folder / "trl"), **shared | options)


def first_batch(trainer):
    return next(iter(trainer.get_train_dataloader()))


def sample(model, prompts, options, keys=None):
    """`onepan.sample`, with a prompt's number as its key."""
    return onepan.sample(model, prompts, keys=keys or [(n,) for n in range(len(prompts))], **vars(options))
