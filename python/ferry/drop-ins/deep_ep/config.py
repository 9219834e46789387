"""V1's tuning, of which only the SMs mean something here."""

from dataclasses import dataclass

import torch

import ferry

topk_idx_t = torch.int64

#: DeepEP's hints take a node to have this many ranks.
NODE_RANKS = 8


@dataclass
class Config:
    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """The two hints add up to ferry's window, which does not depend on the rows."""
        return ferry.window_bytes(num_ranks) - self.get_rdma_buffer_size_hint(
            hidden_bytes, num_ranks
        )

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """A link has two buffers for each one that a rank of the same node has."""
        remote = 2 * ((num_ranks - 1) // NODE_RANKS)
        return ferry.window_bytes(num_ranks) * remote // (remote + NODE_RANKS) // 128 * 128
