"""Tiny random language models of transformers, and what they generate for each prompt alone."""

import functools

import torch
import transformers

import murni.torch

END, PAD = 2, 1
TOKENS = {"vocab_size": 24, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": END}
TEXT = TOKENS | {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PLAIN = TEXT | {"intermediate_size": 16}
GROUPED = PLAIN | {"num_key_value_heads": 1, "head_dim": 8}
PAIR = (
    TOKENS
    | {"d_model": 16, "decoder_start_token_id": 0}
    | {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
)
MANY_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 2}  # So that the attention of a prompt is streamed.
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 10.0}
MODELS = {
    "Bart": ("BartForConditionalGeneration", PAIR | {"forced_bos_token_id": 5}),
    "Bloom": ("BloomForCausalLM", TEXT),
    "Falcon with ALiBi": ("FalconForCausalLM", TEXT | {"alibi": True, "multi_query": False}),
    "GPT-2": ("GPT2LMHeadModel", TEXT | {"num_hidden_layers": 2, "n_positions": 300}),
    "GPTBigCode": ("GPTBigCodeForCausalLM", TEXT),
    "GPT-J": ("GPTJForCausalLM", TEXT | {"rotary_dim": 4}),
    "GPT-Neo": ("GPTNeoForCausalLM", TEXT | {"attention_types": [[["local"], 1]], "window_size": 4}),
    "GPT-NeoX": ("GPTNeoXForCausalLM", PLAIN),
    "Gemma 2": ("Gemma2ForCausalLM", GROUPED | {"sliding_window": 4}),
    "Llama with dynamic RoPE": (
        "LlamaForCausalLM",
        GROUPED | MANY_HEADS | {"max_position_embeddings": 8, "rope_parameters": DYNAMIC},
    ),
    "MPT": ("MptForCausalLM", TEXT),
    "Mistral": ("MistralForCausalLM", GROUPED | {"sliding_window": 4}),
    "OLMo 2": ("Olmo2ForCausalLM", PLAIN),
    "OPT": ("OPTForCausalLM", TEXT | {"ffn_dim": 16, "word_embed_proj_dim": 8}),
    "Phi": ("PhiForCausalLM", PLAIN),
    "Phi-3 with LongRoPE": (
        "Phi3ForCausalLM",
        PLAIN | {"num_hidden_layers": 2, "original_max_position_embeddings": 8, "rope_parameters": LONG},
    ),
    "Qwen 3": ("Qwen3ForCausalLM", GROUPED),
    "T5": (
        "T5ForConditionalGeneration",
        TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    ),
    "Whisper": ("WhisperForConditionalGeneration", PAIR | {"num_mel_bins": 4, "max_source_positions": 6}),
    "XGLM": ("XGLMForCausalLM", TEXT | {"ffn_dim": 16}),
}
WHISPER = {
    "lang_to_id": {"<|en|>": 17, "<|fr|>": 18, "<|de|>": 19},
    "task_to_id": {"translate": 20, "transcribe": 21},
    "no_timestamps_token_id": 23,
    "forced_decoder_ids": [[1, None], [2, 21]],
    "is_multilingual": True,
    "suppress_tokens": [3, 4, 23],
    "begin_suppress_tokens": [END, 5],
    "max_length": 9,
}
PROMPTS = [[5, 9, 3], [7, 4, 11, 6, 13, 8, 20, 3, 15, 10], [12]]


def built(cls, settings):
    """With weights so large that every position and every key matters."""
    torch.manual_seed(0)
    cls = getattr(transformers, cls)
    module = cls(cls.config_class(**settings)).eval()
    for x in module.parameters():
        if x.ndim > 1:
            torch.nn.init.normal_(x, std=0.4)
    if module.config.model_type == "whisper":
        module.generation_config = transformers.GenerationConfig(**TOKENS, **WHISPER, decoder_start_token_id=0)
        del module.generation_config.vocab_size
    return module


@functools.cache
def converted(name):
    module = built(*MODELS[name])
    return module, murni.torch.convert_decoder(module)


def inputs_of(module):
    if module.main_input_name == "input_ids":
        return PROMPTS
    return 3 * torch.randn(3, 4, 12, generator=torch.Generator().manual_seed(0))


def alone(module, prompts, **settings):
    """transformers' rows for each prompt, up to their end tokens."""
    rows, ends = [], settings.get("eos_token_id", END)
    for prompt in prompts:
        prompt = torch.as_tensor(prompt)[None]
        for part in module.modules():  # Dynamic RoPE remembers the longest text so far.
            if getattr(part, "rope_type", None) == "dynamic":
                part(torch.zeros(1), torch.zeros(1, 1, dtype=torch.long))
        start = 1 if module.config.is_encoder_decoder else prompt.shape[1]
        for row in module.generate(prompt, return_dict_in_generate=True, **settings).sequences.tolist():
            stops = [n + 1 for n in range(start, len(row)) if row[n] in (ends if isinstance(ends, list) else [ends])]
            rows.append(row[: min(stops, default=len(row))])
    return rows


def batched(module, prompts, rows):
    """`rows` as a batch has them: padded on the left to one length of prompt, and on the right to one length."""
    if not module.config.is_encoder_decoder:
        gaps = [max(map(len, prompts)) - len(prompt) for prompt in prompts for _ in range(len(rows) // len(prompts))]
        rows = [[PAD] * gap + row for gap, row in zip(gaps, rows)]
    return [row + [PAD] * (max(map(len, rows)) - len(row)) for row in rows]


def expected(module, prompts, **settings):
    return batched(module, prompts, alone(module, prompts, **settings))
