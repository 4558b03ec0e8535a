"""Searches Python's language reference by meaning, with a pretrained MiniLM, wrapped and not.

    python examples/semantic_search.py ["a question" ...] [--model NAME_OR_FOLDER]

The model is sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0), from the Hugging Face hub unless
a folder is named. The text is that of `help()`, by the Python Software Foundation.
"""

import argparse
import builtins
import os
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from pydoc_data.topics import topics

import numpy
import torch
from sentence_transformers import SentenceTransformer

import torch_cudagraph_ext as cg

QUESTIONS = ["How do I leave a loop early?", "What happens if I divide by zero?"]
MODEL = os.environ.get("CUDAGRAPH_EXT_MINILM") or "sentence-transformers/all-MiniLM-L6-v2"


def read_sentences() -> list[str]:
    docstrings = [it.__doc__ or "" for module in (builtins, os, re) for it in vars(module).values()]
    text = " ".join(" ".join([*topics.values(), *docstrings]).split())
    found = re.split(r"(?<=[.:;]) (?=[A-Z\"])", text)
    return list(dict.fromkeys(it for it in found if 20 <= len(it) <= 400))


def timed(work: Callable[[], numpy.ndarray]) -> tuple[numpy.ndarray, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def encode_singly(model: SentenceTransformer, queries: list[str]) -> numpy.ndarray:
    return numpy.stack([model.encode(query) for query in queries])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default=MODEL, help="default: $CUDAGRAPH_EXT_MINILM, or MiniLM")
    arguments = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if on_gpu else "No GPU: the wrapper runs eagerly.")
    sentences = read_sentences()[: 3000 if on_gpu else 100]
    queries = [" ".join(it.split()[:12]) for it in sentences[: len(sentences) // 6]]
    load = partial(SentenceTransformer, arguments.model, model_kwargs={"dtype": torch.float32})
    eager, fast = load(), load()
    fast[0].model = cg.graphed(fast[0].model)  # The one line.

    # Libraries load kernels and make plans for each new shape. Neither side is to pay for that.
    corpus = eager.encode(sentences)
    encode_singly(eager, queries)

    encode_all = methodcaller("encode", sentences)
    search = partial(encode_singly, queries=queries)
    stages = {f"pass {n} over {len(sentences)} sentences": encode_all for n in (1, 2, 3)}
    stages |= {f"round {n} of {len(queries)} single queries": search for n in (1, 2)}
    for name, stage in stages.items():
        expected, eager_time = timed(partial(stage, eager))
        found, fast_time = timed(partial(stage, fast))
        print(f"{name}: {eager_time * 1e3:.0f} ms eager, {fast_time * 1e3:.0f} ms graphed")
        if not numpy.array_equal(found, expected):
            sys.exit("The wrapped model gave other embeddings than eager.")

    for question in arguments.questions:
        print(f"\n{question}\n  {sentences[(corpus @ fast.encode(question)).argmax()]}")
    print(f"\n{cg.explain(fast[0].model)}")


if __name__ == "__main__":
    main()
