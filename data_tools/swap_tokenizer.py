"""Give a model another tokenizer. Tokens with the same bytes keep their rows, and the others get new ones.

mean    a new token's row is the mean of the rows of its pieces in the old tokenizer
omp     it is the combination of shared tokens that rebuilds it in a donor model (arXiv 2506.06607)

python data_tools/swap_tokenizer.py --model HuggingFaceTB/SmolLM2-135M --tokenizer openai-community/gpt2 --out swapped
"""

import re
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from common import cli
from common.checkpoint import card
from common.console import progress, say
from common.flags import Bounded, flag
from common.launching import tool
from common.models.source import Source
from common.paths import new_folder
from onepan import parts
from onepan.errors import require
from onepan.weights import loading, model_files, vocab
from onepan.weights.loading import DTYPES
from onepan.weights.merging import merged

ROLES = ("eos", "bos", "unk", "pad")


@dataclass(kw_only=True)
class Config(Bounded):
    model: str
    """The model's hub name or folder."""
    tokenizer: str
    """The new tokenizer's hub name or folder."""
    out: str
    """A new folder."""
    method: Literal["mean", "omp", "random"] = "mean"
    """random is a baseline: new rows drawn with the old rows' mean and spread."""
    donor: str | None = None
    """For omp, a model that uses the new tokenizer; by default --tokenizer itself."""
    k: int = flag(64, at_least=1)
    """Shared tokens in each combination."""
    search_dtype: Literal["fp32", "bf16"] = "fp32"
    """Precision in which omp picks tokens. It always fits their weights in fp32."""
    seed: int = 0
    """Seeds --method random."""
    trust_remote_code: bool = False
    """Let the repository run its own Python code."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.donor or self.method == "omp", "--donor is for --method omp")


def match_special(old: Any, new: Any) -> dict[int, int]:
    """Map new special ids to old ones. Add to `new` any unmatched token that the old template or BOS needs."""
    old_ids = {old.convert_ids_to_tokens(n): n for n in sorted(vocab.special_ids(old))}
    by_role = [(getattr(new, f"{role}_token_id"), getattr(old, f"{role}_token_id")) for role in ROLES]
    by_name = [(n, old_ids.get(new.convert_ids_to_tokens(n))) for n in sorted(vocab.special_ids(new))]
    matched: dict[int, int] = {}
    for ours, theirs in [by_role[0], *by_name, *by_role[1:]]:
        if ours is not None and theirs is not None and ours not in matched and theirs not in matched.values():
            matched[ours] = theirs
    template, bos = old.get_chat_template() if old.chat_template else "", vocab.leading_ids(old)
    for text, n in old_ids.items():
        if n not in matched.values() and (text in template or n in bos):
            while text in new.get_vocab():  # the name has another role there
                text = f"<{text}>"
            new.add_tokens([text], special_tokens=True)
            matched[new.convert_tokens_to_ids(text)] = n
    names = {old.convert_ids_to_tokens(theirs): new.convert_ids_to_tokens(ours) for ours, theirs in matched.items()}
    if template:  # the model knows its own template, not the new tokenizer's
        pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        new.chat_template = re.sub(pattern, lambda match: names[match[0]], template) if names else template
    if bos:
        new.bos_token = names[old.bos_token]
    if bos or vocab.leading_ids(new):
        new.add_bos_token = bool(bos)
    return matched


def match_text(old: Any, new: Any) -> tuple[dict[int, int], dict[int, list[int]]]:
    """Map each new id to the old id with the same bytes, and each other new id to its pieces' old ids."""
    old_bytes, new_bytes, old_ids = vocab.token_bytes(old), vocab.token_bytes(new), old.get_vocab()
    # SentencePiece has some bytes twice: as text, and as a fallback that it hardly uses.
    ranked = sorted(old_ids.items(), key=lambda item: (not item[0].startswith("<0x"), -item[1]))
    by_bytes = {old_bytes[n]: n for _, n in ranked if old_bytes[n]}

    def pieces(text: bytes) -> list[int]:
        for before in ("", "\n"):  # the second hides the space that some tokenizers put before a text
            options = {"add_special_tokens": False, "split_special_tokens": True}
            ids = old.encode(before + text.decode(errors="ignore"), **options)[len(old.encode(before, **options)) :]
            if b"".join(old_bytes[n] for n in ids) == text:
                return list(ids)
        ids = []
        while text:  # part of a character: take the longest token that fits, and skip a byte that has none
            size = next((size for size in range(len(text), 0, -1) if text[:size] in by_bytes), 1)
            if text[:size] in by_bytes:
                ids.append(by_bytes[text[:size]])
            text = text[size:]
        return ids

    shared, split = {}, {}
    for token, n in new.get_vocab().items():
        if token in old_ids and old_bytes[old_ids[token]] == new_bytes[n] != b"":
            shared[n] = old_ids[token]
        elif new_bytes[n] in by_bytes:
            shared[n] = by_bytes[new_bytes[n]]
        elif new_bytes[n] and (ids := pieces(new_bytes[n])):
            split[n] = ids
    return shared, split


def matching_pursuit(targets: Tensor, atoms: Tensor, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Pick `k` atoms per target, each to best fit the residual. Return the picks and weights, both [targets, k]."""
    k = min(k, *atoms.shape)
    directions, all_picks, all_weights = F.normalize(atoms, dim=1).to(dtype), [], []
    for target in progress(iterable=targets.split(128), desc="matching pursuit", unit="batch", delay=1):
        residual, picks = target.clone(), target.new_zeros(len(target), k, dtype=torch.long)
        basis = target.new_zeros(len(target), k, target.shape[1])  # orthonormal, spanning the picks so far
        for n in range(k):
            picks[:, n] = (residual.to(dtype) @ directions.T).abs_().scatter_(1, picks[:, :n], -1).max(1).indices
            fresh = atoms[picks[:, n], None]
            basis[:, n] = F.normalize(fresh - fresh @ basis[:, :n].mT @ basis[:, :n], dim=2, eps=1e-6)[:, 0]
            residual -= (residual * basis[:, n]).sum(1, keepdim=True) * basis[:, n]
        chosen = atoms[picks].double()
        gram = chosen @ chosen.mT
        gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-7).add_(1e-12)  # two tokens can have the same row
        all_picks.append(picks)
        all_weights.append(torch.linalg.solve(gram, chosen @ target.double()[..., None])[..., 0].float())
    return torch.cat(all_picks), torch.cat(all_weights)


def renumber_settings(lm: PreTrainedModel, new_id: dict[int, int], eos: int) -> None:
    """Renumber the token ids in the model's configs. A tower's id, such as an image's, becomes -1 if unmatched."""
    text = lm.config.get_text_config()
    for config in [text, lm.generation_config, *([lm.config] if lm.config is not text else [])]:
        for name, value in list(vars(config).items()):
            if value is None or not name.endswith(("_token_id", "_token_index", "suppress_tokens")):
                continue
            is_towers = config is lm.config and config is not text and not name.startswith(("bos", "eos", "pad"))
            if isinstance(value, list):
                moved: Any = [new_id[n] for n in value if n in new_id]
            else:
                moved = new_id.get(value, -1 if is_towers else None)
            setattr(config, name, eos if name == "eos_token_id" and moved in (None, []) else moved)


def merged_weights(source: Source) -> PreTrainedModel:
    """Load the Hugging Face model in fp32, with any adapter folded in."""
    source.require_language_model()
    lm = loading.with_adapter(loading.lazy_model(source), source)
    return loading.with_towers(merged(lm), source)


@torch.no_grad()
def main(cfg: Config) -> None:
    out = new_folder(cfg.out)
    source = Source(cfg.model, cfg.trust_remote_code)
    old, new = source.tokenizer, Source(cfg.tokenizer, cfg.trust_remote_code, flag="--tokenizer").tokenizer
    donor = Source(cfg.donor or cfg.tokenizer, cfg.trust_remote_code, flag="--donor")
    if cfg.method == "omp":
        require(donor.vocabulary_fingerprint() == vocab.fingerprint(new), f"--donor {donor.name} has another tokenizer")
        donor_lm = merged_weights(donor)
    special = match_special(old, new)
    shared, split = match_text(old, new)
    copied = {ours: theirs for ours, theirs in (shared | special).items() if theirs < source.vocab_size}
    split = {n: [p for p in pieces if p < source.vocab_size] for n, pieces in split.items() if n not in copied}
    lm = merged_weights(source)
    embedding, head = lm.get_input_embeddings(), lm.get_output_embeddings()
    size = max(new.get_vocab().values()) + 1
    if all(copied.get(n) == n for n in range(min(size, source.vocab_size))) and len(new) == len(old):
        size, copied = source.vocab_size, {n: n for n in range(source.vocab_size)}  # keep the padding rows too
    torch.manual_seed(cfg.seed)
    pursuits: dict[int, tuple[Tensor, Tensor]] = {}

    def rebuilt(rows: Tensor, donor_layer: str) -> Tensor:
        table = rows[: len(old)].mean(0).expand(size, *rows.shape[1:]).clone()  # for a special token with no match
        table[list(copied)] = rows[list(copied.values())]
        for n, pieces in split.items():
            table[n] = rows[pieces].mean(0) if pieces else table[n]
        if cfg.method == "random" and split:
            table[list(split)] = rows.mean(0) + rows.std(0) * torch.randn(len(split), *rows.shape[1:])
        if cfg.method == "omp":
            theirs = getattr(donor_lm, donor_layer)().weight
            anchors, wanted = ([n for n in group if n < len(theirs)] for group in (sorted(shared), split))
            if wanted and anchors:
                if id(theirs) not in pursuits:
                    dtype = DTYPES[cfg.search_dtype]
                    pursuits[id(theirs)] = matching_pursuit(theirs[wanted], theirs[anchors], cfg.k, dtype)
                picks, weights = pursuits[id(theirs)]
                ours = table[anchors].view(len(anchors), -1)
                combined = F.embedding_bag(picks, ours, per_sample_weights=weights, mode="sum")
                table[wanted] = combined.view(-1, *rows.shape[1:])
        return table

    tables = {}
    for name, module in parts.token_tables(lm).items():
        donor_layer = "get_output_embeddings" if module is head else "get_input_embeddings"
        for own_name, rows in module.named_parameters():
            if module is embedding or rows is not embedding.weight:
                tables[f"{name}.{own_name}"] = rebuilt(rows, donor_layer)
        module.padding_idx = None
    lm.resize_token_embeddings(size, mean_resizing=False)  # this also ties a tied head again
    for name, table in tables.items():
        lm.get_parameter(name).copy_(table)

    renumber_settings(lm, {theirs: ours for ours, theirs in copied.items()}, new.eos_token_id)
    new.model_max_length = old.model_max_length
    model_files.save_pretrained(lm, new, out)
    card.write(out, lm, cfg.command_line.quoted())
    say(f"{size:,} tokens: {len(copied):,} copied, {len(split):,} new by {cfg.method}, in {out}")


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
