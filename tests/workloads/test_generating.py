"""`generate` with small models of three families."""

import pytest
import torch
from helpers import on_target

import torch_autosched as tas
from benchmarks.compilations import Compilations, counting_compilations

pytestmark = pytest.mark.slow
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": 64}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, initializer_range=0.5, **sizes, **TOKENS))


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2, "feed_forward_proj": "gated-gelu"}
    return T5ForConditionalGeneration(T5Config(num_layers=1, decoder_start_token_id=0, **sizes, **TOKENS))


def whisper():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    sizes |= {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 16, "max_target_positions": 32}
    config = WhisperConfig(decoder_start_token_id=1, begin_suppress_tokens=None, init_std=0.5, **sizes, **TOKENS)
    return WhisperForConditionalGeneration(config)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("build", "cache"), [(llama, None), (llama, "static"), (t5, None), (whisper, None)])
def test_unseen_prompts_give_eagers_tokens_with_no_trace_or_build(build, cache, target, database, launches, request):
    if target == "cuda" and build is not llama and not request.config.getoption("--all-layers"):
        pytest.skip("one family is enough for CI on the simulator; pass --all-layers")
    model = build().eval().to(on_target(target, torch.empty(1)).device)

    def generate(model, length, tokens):
        prompt = torch.randn(1, 8, 32) if build is whisper else torch.randint(3, 64, (1, length))
        settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "cache_implementation": cache}
        return model.generate(on_target(target, prompt), do_sample=False, disable_compile=True, **settings)

    def workload(model):
        generate(model, 3, 3), generate(model, 7, 5)

    fast = tas.optimize(model, workload=workload, freeze=True, library=False, trials=0, database=database)
    # With a static cache, transformers passes a prompt of one token with other arguments: a kind of call of its own.
    for length, tokens in [(5, 4), (2 if cache else 1, 3), (6, 5)]:
        torch.manual_seed(length)
        expected = generate(model, length, tokens)
        torch.manual_seed(length)
        launches.clear()
        with counting_compilations() as counts:
            assert torch.equal(generate(fast, length, tokens), expected)
        assert counts == Compilations() and len(launches) >= tokens + (build is not llama)
