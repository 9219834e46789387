"""examples/pretrained_moe.py, on a small model of its default's kind."""

import tokenizers
import torch
import transformers

from commands import TOP, TORCHRUN, run


def model_save(folder):
    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator(["a"], vocab_size=256, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words._tokenizer).save_pretrained(folder)
    config = transformers.GraniteMoeConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_local_experts=8,
        num_experts_per_tok=3,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.GraniteMoeForCausalLM(config).save_pretrained(folder)


def test_spread_experts_give_the_models_perplexity_and_few_bits_change_it(tmp_path):
    model_save(tmp_path)
    program = TOP / "examples/pretrained_moe.py", f"--model={tmp_path}", "--context=64"
    done = run(*TORCHRUN, "--nproc-per-node=2", *program, FERRY_RANKS_PER_NODE="1")
    found = {line.split()[0]: float(line.split()[1]) for line in done.stdout.splitlines()}
    print(done.stdout)
    published = found.pop("published")
    assert len(set(found.values())) == 6
    assert abs(found["bf16/bf16"] / published - 1) < 0.005
    assert all(abs(each / published - 1) < 0.05 for each in found.values())
