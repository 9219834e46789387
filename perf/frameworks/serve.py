"""Times a whole vLLM server on four ranks of one GPU, with each all-to-all back end that is named.

    python3 perf/frameworks/serve.py allgather_reducescatter deepep_low_latency

The model is a Qwen3-MoE with random weights. The server's log-probabilities are compared with
transformers', also while ranks are uneven or idle. Prints a JSON line for each back end and load.
"""

import contextlib
import json
import os
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

import job

BACK_ENDS = "allgather_reducescatter", "deepep_low_latency", "deepep_high_throughput", "deepep_v2"
SEQUENCES, START_LIMIT_S = 128, 600
#: Of each rank's prompts. With log-probabilities for all, the front end would set the time.
CHECKED = 8
#: By then a server has stopped spinning.
IDLE_S = 1.5
#: Of a log-probability. Rounding gives 0.03, and the loss of one rank's last answers 0.13.
MEDIAN_ERROR, LARGE_ERROR = 0.07, 1.0


class Load(NamedTuple):
    prompts: tuple[int, ...]  # for each rank
    prompt_tokens: int
    new_tokens: int


UNTIMED = Load((8, 1, 4, 2), 37, 8), Load((0, 0, 0, 1), 5, 16)
TIMED = {
    "decode": Load((SEQUENCES,) * job.RANKS, 2, 64),
    "prefill": Load((32,) * job.RANKS, 512, 1),
}


def model_make(folder: str) -> Any:
    """Its experts decide the output, and its router is sharp, so a near tie changes little."""
    config = Qwen3MoeConfig(
        vocab_size=job.VOCABULARY,
        hidden_size=job.HIDDEN,
        num_hidden_layers=job.LAYERS,
        num_attention_heads=job.HEADS,
        num_key_value_heads=job.KV_HEADS,
        head_dim=job.HEAD_SIZE,
        num_experts=job.EXPERTS,
        num_experts_per_tok=job.TOPK,
        moe_intermediate_size=job.EXPERT_HIDDEN,
        norm_topk_prob=True,
        max_position_embeddings=1024,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = Qwen3MoeForCausalLM._from_config(config, dtype=torch.bfloat16)
    gains = {"embed_tokens": 10, "o_proj": 0.1, "mlp.gate.": 3, "lm_head": 3}
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.mul_(next((gain for part, gain in gains.items() if part in name), 1))
    model.save_pretrained(folder)
    words = models.WordLevel({str(n): n for n in range(job.VOCABULARY)}, unk_token="0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    return model.float()


def command(folder: str, back_end: str, ports: tuple[int, int], rank: int) -> list[str]:
    """As on four machines with a GPU each. Graphs are captured without torch.compile."""
    host_waits = back_end == "deepep_high_throughput"
    graphs = {"mode": 0, "cudagraph_mode": "NONE" if host_waits else "FULL_DECODE_ONLY"}
    sizes = {"cudagraph_capture_sizes": [1, 16, SEQUENCES]}
    options = {
        "data-parallel-size": job.RANKS,
        "data-parallel-size-local": 1,
        "data-parallel-address": job.LOOPBACK,
        "data-parallel-rpc-port": ports[1],
        "all2all-backend": back_end,
        "attention-backend": "TRITON_ATTN",
        "compilation-config": json.dumps(graphs | sizes),
        "kernel-config": json.dumps({"enable_jit_warmup": False, "enable_cutedsl_warmup": False}),
        "max-num-seqs": SEQUENCES,
        "max-num-batched-tokens": 256 if back_end == "deepep_low_latency" else 2048,
        "gpu-memory-utilization": 0.05,
        "kv-cache-memory-bytes": 1 << 29,
    }
    if rank:
        options["data-parallel-start-rank"] = rank
    else:
        options |= {"host": job.LOOPBACK, "port": ports[0], "api-server-count": 1}
    switches = ["--enable-expert-parallel", "--no-enable-prefix-caching"]
    switches += ["--headless"] if rank else []
    return ["vllm", "serve", folder, *switches, *(f"--{k}={v}" for k, v in options.items())]


def ask(port: int, path: str, body: object = None, rank: int = 0) -> bytes:
    request = urllib.request.Request(
        f"http://{job.LOOPBACK}:{port}/{path}",
        None if body is None else json.dumps(body).encode(),
        {"Content-Type": "application/json", "X-data-parallel-rank": str(rank)},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=120) as answer:
        return bytes(answer.read())


def start_await(port: int, ranks: job.Ranks, logs: Path) -> None:
    for _ in range(4 * START_LIMIT_S):
        job.failures_check(ranks, logs)
        try:
            ask(port, "health")
            return
        except OSError:
            time.sleep(0.25)
    raise SystemExit(f"the server has not started in {START_LIMIT_S} s: see {logs}")


def complete(port: int, load: Load, rank: int, checked: bool) -> list[dict[str, Any]]:
    """Asks a rank to go on from its checked prompts, or from the others."""
    size, seed = (load.prompts[rank], load.prompt_tokens), torch.Generator().manual_seed(rank)
    prompts = torch.randint(job.VOCABULARY, size, generator=seed).tolist()
    prompts = prompts[:CHECKED] if checked else prompts[CHECKED:]
    if not prompts:
        return []
    body = {"prompt": prompts, "max_tokens": load.new_tokens, "ignore_eos": True}
    body |= {"logprobs": 0, "return_token_ids": True} if checked else {}
    return list(json.loads(ask(port, "v1/completions", body, rank))["choices"])


def median_error(model: Any, load: Load, by_rank: list[list[dict[str, Any]]]) -> float:
    """Each rank must be right by itself."""
    medians = []
    for rank, choices in enumerate(by_rank):
        if not choices:
            continue
        rows = [each["prompt_token_ids"] + each["token_ids"] for each in choices]
        tokens = torch.tensor(rows, device=model.device)
        logits = model(tokens[:, :-1], logits_to_keep=load.new_tokens).logits
        want = logits.log_softmax(2).gather(2, tokens[:, -load.new_tokens :, None])[..., 0].cpu()
        got = torch.tensor([each["logprobs"]["token_logprobs"] for each in choices])
        errors = (got - want).abs()
        medians.append(float(errors.median()))
        if not (medians[-1] < MEDIAN_ERROR and (errors > LARGE_ERROR).float().mean() < 0.1):
            raise SystemExit(f"wrong result on rank {rank}: the median error is {medians[-1]:.3f}")
    return max(medians)


def load_run(model: Any, port: int, load: Load) -> dict[str, float]:
    sent, start = job.loopback_bytes(), time.perf_counter()
    with ThreadPoolExecutor(2 * job.RANKS) as pool:
        ranks, checked = [*range(job.RANKS)] * 2, [True] * job.RANKS + [False] * job.RANKS
        by_rank = list(pool.map(partial(complete, port, load), ranks, checked))[: job.RANKS]
    seconds, sent = time.perf_counter() - start, job.loopback_bytes() - sent
    tokens = sum(load.prompts) * (load.prompt_tokens + load.new_tokens - 1)
    return {
        "tokens_per_s": round(tokens / seconds),
        "wire_bytes_per_token": round(sent / tokens),
        "median_error": round(median_error(model, load, by_rank), 3),
    }


@contextlib.contextmanager
def servers(folder: str, back_ends: list[str], per_node: int, logs: Path) -> Iterator[list[int]]:
    """Gives their ports. They start together, and an idle one takes no time from another."""
    with contextlib.ExitStack() as stack:
        starting = []
        for back_end in back_ends:
            ports, own = (job.free_port(), job.free_port()), logs / f"vllm-{back_end}-{per_node}"
            ranks = job.started(partial(command, folder, back_end, ports), per_node, own)
            starting.append((ports[0], stack.enter_context(ranks), own))
        for server in starting:
            start_await(*server)
        yield [port for port, _, _ in starting]


def timed(model: Any, port: int, load: Load) -> dict[str, float]:
    """The first run compiles kernels."""
    runs = [load_run(model, port, load) for _ in range(4)][1:]
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def main() -> None:
    parser = job.parser_of(__doc__)
    parser.add_argument("back_ends", nargs="+", choices=BACK_ENDS)
    args = parser.parse_args()
    # By default deepep_v2 has no node sums, and the sampler needs FlashInfer.
    os.environ["VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION"] = "1"
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        model = model_make(folder)
        with servers(folder, args.back_ends, args.per_node, args.logs) as ports:
            for back_end, port in zip(args.back_ends, ports, strict=True):
                case = {"framework": "vllm", "dispatcher": back_end, "per_node": args.per_node}
                for load in UNTIMED:
                    load_run(model, port, load)
                for name, load in TIMED.items():
                    print(json.dumps(case | {"load": name} | timed(model, port, load)), flush=True)
                time.sleep(IDLE_S)


if __name__ == "__main__":
    main()
