"""Every rank's tokens, from a seed, and what each rank must get of them."""

import torch

from ranks import RANKS

EXPERTS, LOCAL, TOPK, MOST = 16, 4, 3, 40


def bytes_of(x):
    return x.new_empty(x.shape).copy_(x).view(torch.uint8)


def same(got, want):
    """Bit for bit, on any dtype."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert torch.equal(bytes_of(got), bytes_of(want))


def to_fp8(x, pow2=False):
    blocks = x.float().unflatten(1, (x.shape[1] // 128, 128))
    largest = blocks.abs().amax(2).clamp(min=1e-4)
    scales = largest * (1 / 448)
    if pow2:
        scales = 2 ** scales.log2().ceil()
    factor = 1 / scales if pow2 else torch.full_like(largest, 448) / largest
    return (blocks * factor[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


class Layer:
    """Values are small integers and weights are quarters, so that every sum is exact in BF16."""

    def __init__(self, rank, seed=0, hidden=256, tokens=(MOST, 0, 7, 33), real=False):
        generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
        count = sum(tokens)
        self.rank, self.tokens = rank, tokens
        if real:
            self.all_x = torch.randn(count, hidden, generator=generator).bfloat16()
        else:
            self.all_x = torch.randint(-3, 4, (count, hidden), generator=generator).bfloat16()
        self.all_ids = torch.rand(count, EXPERTS, generator=generator).topk(TOPK).indices
        self.all_ids[torch.rand(count, TOPK, generator=generator) < 0.15] = -1
        self.all_weights = torch.randint(1, 5, (count, TOPK), generator=generator) / 4
        self.source = torch.arange(RANKS).repeat_interleave(torch.tensor(tokens))
        self.index = torch.cat([torch.arange(n) for n in tokens])
        self.x, self.ids, self.weights = map(self.own, (self.all_x, self.all_ids, self.all_weights))

        held = self.all_ids // LOCAL == rank
        #: The tokens that arrive, and their slots as this rank sees them.
        self.arrivals = held.any(1).nonzero().flatten()
        self.local_ids = torch.where(held, self.all_ids % LOCAL, -1)[self.arrivals]
        self.local_weights = (self.all_weights * held)[self.arrivals]
        #: For each local expert, its tokens and their slots.
        self.by_expert = [(self.all_ids == rank * LOCAL + e).nonzero().T for e in range(LOCAL)]
        self.counts = [tokens.numel() for tokens, _ in self.by_expert]
        self.in_rank = torch.stack([(self.ids // LOCAL == r).any(1) for r in range(RANKS)], 1)

    def own(self, everyones):
        return everyones[self.source == self.rank].clone()

    def kept(self, room, align):
        """For all slots: whether the row is among the first `room` of its expert's rank."""
        kept = torch.zeros_like(self.all_ids, dtype=torch.bool)
        for expert in range(EXPERTS):
            if expert % LOCAL == 0:
                left = room[expert // LOCAL]
            tokens, slots = (self.all_ids == expert).nonzero().T
            kept[tokens[:left], slots[:left]] = True
            left = max(left - len(tokens) - -len(tokens) % align, 0)
        return kept

    def gain(self, local_ids):
        """An expert multiplies its rows by this."""
        return torch.where(local_ids < 0, 0, (self.rank * LOCAL + local_ids) % 3 + 1)

    def answer_tokens(self, x, local_ids, weights):
        return (x * (self.gain(local_ids) * weights).sum(1, keepdim=True)).bfloat16()

    def gains(self):
        return torch.where(self.ids < 0, 0, self.ids % 3 + 1)

    def result(self):
        return (self.x * (self.gains() * self.weights).sum(1, keepdim=True) + 0).bfloat16()
