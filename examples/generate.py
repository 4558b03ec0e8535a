"""Generates text with a wrapped Hugging Face model, and compares tokens and times with eager.

    python examples/generate.py

The model is a Llama with random weights, so nothing is downloaded. On a GPU it has the shape of
SmolLM2-135M; on a CPU, where a wrapper only calls its target, it is tiny.
"""

import argparse
import sys
import time
import warnings
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import torch_cudagraph_ext as cg

PROMPT_LENGTH = 16
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
TINY = SMOLLM2 | {
    "vocab_size": 256,
    "hidden_size": 72,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
}


def generate(
    model: Any, prompt: torch.Tensor, count: int, cache: StaticCache | None
) -> tuple[list[int], float]:
    """Returns the new tokens and the seconds that they took."""
    if cache is not None:
        cache.reset()
    start = time.perf_counter()
    # Given a static cache, generate would otherwise compile the model itself.
    output = model.generate(
        prompt, max_new_tokens=count, do_sample=False, past_key_values=cache, disable_compile=True
    )
    return output[0, PROMPT_LENGTH:].tolist(), time.perf_counter() - start


def compare(model: Any, count: int, cache: StaticCache | None) -> bool:
    fast = cg.graphed(model)
    prompts = torch.randint(model.config.vocab_size, (6, 1, PROMPT_LENGTH), device=model.device)
    same = True
    for prompt in prompts:  # The first few warm up and capture; the last is the one timed.
        expected, eager_seconds = generate(model, prompt, count, cache)
        tokens, seconds = generate(fast, prompt, count, cache)
        same &= tokens == expected
    report = cg.explain(fast)
    print(
        f"{'default' if cache is None else 'static'} cache: "
        f"eager {count / eager_seconds:.0f} tokens/s, graphed {count / seconds:.0f} tokens/s "
        f"({eager_seconds / seconds:.2f}x), {report.replays} of {report.calls} calls replayed, "
        f"{'same' if same else 'DIFFERENT'} tokens"
    )
    for reason in report.reasons[:1]:
        print(f"  not captured whole: the call {reason.cause}")
    return same


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--tiny", action="store_true", default=not on_gpu, help="two small layers")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error(f"--tokens must be at least 1, not {arguments.tokens}")

    print(torch.cuda.get_device_name() if on_gpu else "No GPU: the wrapper runs eagerly.")
    warnings.simplefilter("ignore", cg.FallbackWarning)  # The reason is printed instead.
    torch.manual_seed(0)
    config = LlamaConfig(**(TINY if arguments.tiny else SMOLLM2), eos_token_id=None)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = LlamaForCausalLM(config).eval()

    # A static cache needs one graph for all lengths, and the default cache one for each.
    static = StaticCache(config=config, max_cache_len=PROMPT_LENGTH + arguments.tokens)
    agreed = [compare(model, arguments.tokens, cache) for cache in (static, None)]
    if not all(agreed):
        sys.exit("The wrapped model gave other tokens than eager.")


if __name__ == "__main__":
    main()
