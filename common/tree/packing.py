"""Dealing an update's examples into micro-batches for every rank."""

from collections.abc import Sequence

from common.example import Example
from common.tree.layout import shared_length, sort_key


def _tree_size(example: Example) -> int:
    rows = sorted((b.ids for b in example.branches), key=sort_key)
    return example.n_tokens - sum(map(shared_length, rows, rows[1:]))


def pack(examples: Sequence[Example], ranks: int, micro_tokens: int, tree: bool = True) -> list[list[list[int]]]:
    """Deal examples into `[rank][micro-batch]` lists of indices. Every rank gets as many lists; some may be empty.

    Sorting puts examples with a common prefix side by side. That order is cut into the fewest rounds that fit
    `micro_tokens`, and then as evenly as it can be, so that one prompt with many samples still uses every rank.
    """
    if tree:
        order = sorted(range(len(examples)), key=lambda i: sort_key(examples[i].branches[0].ids))
        firsts = [examples[i].branches[0].ids for i in order]
        alone = [_tree_size(examples[i]) for i in order]
        saved = [0, *map(shared_length, firsts, firsts[1:])]
    else:
        widths = [max(len(b.ids) for b in example.branches) for example in examples]
        order = sorted(range(len(examples)), key=lambda i: -widths[i])
        alone = [widths[i] * len(examples[i].branches) for i in order]

    def cut(limit: int) -> list[tuple[int, list[int]]]:
        sizes: list[int] = []
        pieces: list[list[int]] = []
        for position, index in enumerate(order):
            if pieces:
                more = (
                    alone[position] - saved[position] if tree else widths[pieces[-1][0]] * len(examples[index].branches)
                )
                if sizes[-1] + more <= limit:
                    sizes[-1] += more
                    pieces[-1].append(index)
                    continue
            sizes.append(alone[position])
            pieces.append([index])
        return list(zip(sizes, pieces))

    rounds = max(1, -(-len(cut(micro_tokens)) // ranks))
    low, high = 0, micro_tokens
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(cut(middle)) <= rounds * ranks else (middle + 1, high)
    # Sharded ranks wait for each other in every round, so a round gets pieces of like size.
    pieces = [sorted(piece) for _, piece in sorted(cut(high), reverse=True)]
    pieces += [[] for _ in range(rounds * ranks - len(pieces))]
    return [[pieces[n * ranks + (~rank % ranks if n % 2 else rank)] for n in range(rounds)] for rank in range(ranks)]
