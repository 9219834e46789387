"""The checks of perf/frameworks, whose servers and trainers need a GPU."""

import pytest
import torch

import job
import serve
import train


def sampled(model, load):
    """What a server with this model would answer."""
    tokens = torch.randint(job.VOCABULARY, (load.prompts[0], load.prompt_tokens))
    logprobs = []
    for _ in range(load.new_tokens):
        chances = model(tokens.to(model.device)).logits[:, -1].float().log_softmax(1).cpu()
        chosen = chances.exp().multinomial(1)
        tokens = torch.cat([tokens, chosen], 1)
        logprobs.append(chances.gather(1, chosen))
    return [
        {
            "prompt_token_ids": row[: load.prompt_tokens],
            "token_ids": row[load.prompt_tokens :],
            "logprobs": {"token_logprobs": own},
        }
        for row, own in zip(tokens.tolist(), torch.cat(logprobs, 1).tolist(), strict=True)
    ]


def test_a_server_is_wrong_if_one_layer_loses_one_ranks_answers(tmp_path):
    model, load = serve.model_make(tmp_path), serve.Load((serve.CHECKED,), 5, 4)
    right = sampled(model, load)
    assert serve.median_error(model, load, [right, []]) < 0.01
    lost = model.model.layers[-1].mlp.experts.down_proj[: job.EXPERTS // job.RANKS]
    kept = lost.clone()
    lost.zero_()
    wrong = sampled(model, load)
    lost.copy_(kept)
    with pytest.raises(SystemExit, match="wrong result on rank 1"):
        serve.median_error(model, load, [right, wrong])


def steps_of(fall=0.2):
    return [train.Step(8 - fall * n, 3.0, 0.25 * n, 1000 * n) for n in range(job.STEPS)]


@pytest.mark.parametrize(
    "change",
    [{"loss": 6.1}, {"norm": 3.1}, {"loss": float("nan")}, {"norm": float("nan")}],
    ids=str,
)
def test_a_trainer_is_wrong_if_one_step_strays(change):
    steps = steps_of()
    figures = train.figures_of(steps, steps_of())
    assert (figures["correct"], figures["step_ms"], figures["wire_bytes"]) == (True, 250, 1000)
    steps[10] = steps[10]._replace(**change)
    assert not train.figures_of(steps, steps_of())["correct"]


def test_a_trainer_is_wrong_if_it_learns_nothing():
    assert not train.figures_of(steps_of(0.01), steps_of(0.01))["correct"]
