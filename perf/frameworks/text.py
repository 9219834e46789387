"""What the trainers learn: a language in which each token has one of four successors."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from job import SEQUENCE_TOKENS, SEQUENCES

#: So few of the vocabulary that some steps at a low rate learn much.
WORDS = 128


def batches(rank: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Tokens and their labels, each [SEQUENCES, SEQUENCE_TOKENS], on the CPU."""
    seed = torch.Generator()
    successors = torch.randint(WORDS, (WORDS, 4), generator=seed.manual_seed(0)).tolist()
    seed.manual_seed(1 + rank)
    while True:
        first = int(torch.randint(WORDS, (), generator=seed))
        choices = torch.randint(4, (SEQUENCES * SEQUENCE_TOKENS,), generator=seed).tolist()
        walk = itertools.accumulate(choices, lambda at, nth: successors[at][nth], initial=first)
        tokens = torch.tensor(list(walk))
        yield tokens[:-1].view(SEQUENCES, -1), tokens[1:].view(SEQUENCES, -1)
