"""Hugging Face models as they come: their inputs, outputs, caches and `generate`."""

import pytest
import torch
from programs import (
    CALLS,
    DEVICE,
    ON_GPU,
    SEGMENT_CALLS,
    TINY_SIZES,
    assert_same_bits,
    compare,
    tiny_bert,
    tiny_llama,
)

import torch_cudagraph_ext as cg

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore::torch_cudagraph_ext.FallbackWarning"),
]


def tokens(rows=2, length=8):
    return torch.randint(64, (rows, length), device=DEVICE)


def opened(output):
    """The output's type and fields, with a cache replaced by its tensors."""
    fields = dict(output)
    for name, cache in output.items():
        if hasattr(cache, "layers"):  # Releases differ in what they call its field.
            fields[name] = type(cache), [(c.keys, c.values) for c in cache.layers]
    return type(output), fields


def check(model, calls, *, whole=True, fast=None):
    fast = cg.graphed(model) if fast is None else fast
    replays = cg.explain(fast).replays
    results = [fast(**keywords) for keywords in calls]
    for keywords, result in zip(calls, results, strict=True):
        assert_same_bits(opened(result), opened(model(**keywords)))
    report = cg.explain(fast)
    if ON_GPU:
        assert report.replays > replays, str(report)
        assert not (whole and report.reasons), str(report)
    return fast


def test_bert_is_captured_whole():
    check(tiny_bert(), [{"input_ids": tokens()} for _ in range(CALLS)])


def test_vit_is_captured_whole():
    from transformers import ViTConfig, ViTModel

    sizes = {**TINY_SIZES, "image_size": 32, "patch_size": 8, "num_attention_heads": 4}
    calls = [{"pixel_values": torch.randn(2, 3, 32, 32, device=DEVICE)} for _ in range(CALLS)]
    check(ViTModel(ViTConfig(**sizes)).to(DEVICE).eval(), calls)


def test_a_sliding_window_cache_that_uploads_its_width_is_captured_whole():
    from transformers import MistralConfig, MistralModel

    config = MistralConfig(
        **TINY_SIZES, num_attention_heads=4, num_key_value_heads=2, sliding_window=4
    )
    check(MistralModel(config).to(DEVICE).eval(), [{"input_ids": tokens()} for _ in range(CALLS)])


@pytest.mark.parametrize("make", [tiny_bert, tiny_llama])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_mask_with_padding_and_one_without_each_take_eagers_path(make, dtype):
    def calls(lengths):
        masks = [torch.arange(8, device=DEVICE).lt(n).long().repeat(2, 1) for n in lengths]
        return [{"input_ids": tokens(), "attention_mask": mask} for mask in masks]

    model = make().to(dtype)
    fast = check(model, calls([8, 5, 8, 3, 8, 8, 8, 6, 7, 4, 5, 3, 8, 8, 8, 8]))
    before = cg.explain(fast).replays
    check(model, calls([8, 2, 8, 7]), fast=fast)
    assert not ON_GPU or cg.explain(fast).replays == before + 4


def test_a_tokenizers_output_is_an_argument():
    from transformers import BatchEncoding

    def program(wrap):
        embeddings = tiny_bert().embeddings
        fast = wrap(lambda batch: embeddings(batch.input_ids, batch["token_type_ids"]))
        fields = [{"input_ids": tokens(), "token_type_ids": tokens() % 2} for _ in range(CALLS)]
        return [fast(BatchEncoding(data)) for data in fields]

    compare(program)


@pytest.mark.gpu
@pytest.mark.parametrize("read", [lambda it: it[0].offsets, lambda it: it[:1][0].ids])
def test_a_call_may_index_a_tokenizers_output_by_number(read):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BatchEncoding

    tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()

    def program(wrap):
        fast = wrap(lambda batch: batch["input_ids"] * len(read(batch)))
        encodings = tokenizer.encode_batch(["a " * words for words in range(CALLS)])
        return [fast(BatchEncoding({"input_ids": tokens()}, [it])) for it in encodings]

    assert "tokenizer's encodings" in compare(program, replayed="never").explanation()


def test_a_models_output_is_an_argument():
    def program(wrap):
        bert = tiny_bert()
        fast = wrap(lambda output: output.last_hidden_state.mean(1) + output[1])
        return [fast(bert(tokens())) for _ in range(CALLS)]

    compare(program)


@pytest.mark.parametrize("asked_by", ["keyword", "config"])
def test_hidden_states_are_collected_whenever_they_are_asked_for(asked_by):
    model = tiny_bert()
    fast = check(model, [{"input_ids": tokens()} for _ in range(CALLS)])
    model.config.output_hidden_states = asked_by == "config"
    keywords = {"output_hidden_states": True} if asked_by == "keyword" else {}
    calls = [{"input_ids": tokens(), **keywords} for _ in range(SEGMENT_CALLS)]
    check(model, calls, whole=False, fast=fast)
    assert len(fast(**calls[0]).hidden_states) == 3
    model.config.output_hidden_states = False
    check(model, [{"input_ids": tokens()} for _ in range(SEGMENT_CALLS)], whole=False, fast=fast)


@pytest.mark.parametrize("use_cache", [False, True])
def test_llama_is_captured_whole_with_or_without_a_new_cache_in_its_output(use_cache):
    check(tiny_llama(), [{"input_ids": tokens(), "use_cache": use_cache} for _ in range(CALLS)])


def test_a_cache_that_a_replay_returned_can_be_continued():
    model = tiny_llama()
    fast, prompts = cg.graphed(model), [tokens() for _ in range(CALLS)]
    caches = [fast(prompt).past_key_values for prompt in prompts]
    for prompt, cache in zip(prompts, caches, strict=True):
        assert cache.get_seq_length() == 8
        following = tokens(length=1)
        expected = model(following, past_key_values=model(prompt).past_key_values).logits
        assert_same_bits(model(following, past_key_values=cache).logits, expected)


def test_a_loss_is_computed_from_this_calls_labels():
    calls = [{"input_ids": tokens(), "labels": tokens(), "use_cache": False} for _ in range(CALLS)]
    check(tiny_llama(), calls)


@pytest.mark.parametrize("do_sample", [False, True])
def test_generate_replays_its_steps_with_a_static_cache_that_is_reused(do_sample):
    from transformers import StaticCache

    def program(wrap):
        fast, results = wrap(tiny_llama()), []
        cache = StaticCache(config=fast.config, max_cache_len=32)
        options = {"max_new_tokens": 16, "do_sample": do_sample, "disable_compile": True}
        for at_least in (8, 12):
            with wrap.replaying(at_least):
                results.append(fast.generate(tokens(rows=1), past_key_values=cache, **options))
            cache.reset()
        return results

    wrap = compare(program, replayed="somehow")
    if wrap.graphing:
        whole = sum(segment.replays for segment in wrap.report.segments if segment.module == "")
        assert whole >= 20, wrap.explanation()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["default cache", "beams", "a new static cache"],
)
def test_generate_gives_eagers_tokens_and_logits_with_a_cache_of_its_own(options):
    def program(wrap):
        fast = wrap(tiny_llama())
        return [generated(fast, tokens(), **options) for _ in range(5)]

    compare(program, replayed="somehow")


def generated(model, prompt, **options):
    asked = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(prompt, max_new_tokens=12, **asked, **options)
    return output.sequences, output.logits


def tiny_t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {
        "vocab_size": 64,
        "d_model": 32,
        "d_ff": 64,
        "d_kv": 8,
        "num_layers": 2,
        "num_heads": 4,
    }
    config = T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    return T5ForConditionalGeneration(config).to(DEVICE).eval()


@pytest.mark.parametrize("make", [tiny_llama, tiny_t5])
def test_generate_replays_each_length_whole_once_it_has_been_seen(make):
    def program(wrap):
        fast = wrap(make())
        results = [generated(fast, tokens(), do_sample=True) for _ in range(5)]
        with wrap.replaying(12):
            return results, generated(fast, tokens(), do_sample=True)

    compare(program)


@pytest.mark.parametrize("padded", [False, True])
def test_adapters_with_checkpointing_are_replayed_in_both_passes(padded):
    peft = pytest.importorskip("peft")

    @torch.enable_grad()
    def program(wrap):
        model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(lora_dropout=0.1)).train()
        model.gradient_checkpointing_enable()
        fast, mask = wrap(model), torch.ones(2, 8, device=DEVICE)
        mask[0, 6:] = not padded
        adapters = [it for it in model.parameters() if it.requires_grad]
        optimizer = torch.optim.AdamW(adapters)
        for ids in [tokens() for _ in range(SEGMENT_CALLS)]:
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = fast(input_ids=ids, attention_mask=mask, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return [it.detach() for it in adapters]

    wrap = compare(program)
    if wrap.graphing:
        counts = [graph.statistics().execution_count for graph in cg.graphs(wrap.wrappers[0])]
        assert len(counts) == 2 and min(counts) > SEGMENT_CALLS / 2
