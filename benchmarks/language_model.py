"""Race a chat model against llama.cpp in tokens a second, and compare what quantising does to its perplexity.

    language_model.py [--parts speed,perplexity] [--only float32,bfloat16,8,4]

llama.cpp reads files that the `gguf` package writes from the same weights: F32, BF16, Q8_0 and Q4_0. On both sides
every matrix is quantised, the tied embedding too. Each contender has a process of its own, and they take turns.
Decoding is 128 greedy tokens after a prompt of 16, one call for each. The perplexity is that of Python's help texts.
"""

import argparse
import itertools
import json
import logging
import os
import sys
import tempfile
from pydoc_data.topics import topics

import numpy as np
from measuring import ask, run, seconds_of

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = {"float32": "F32", "bfloat16": "BF16", "8": "Q8_0", "4": "Q4_0"}
SHORT, COUNT, LONG = 16, 128, 512  # Tokens


def text_tokens():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    text = "\n".join(topics[name] for name in sorted(topics))
    return np.array(Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json")).encode(text).ids, np.int32)


def write_gguf(path, kind):
    import gguf
    import ml_dtypes  # noqa: F401 (it gives NumPy the checkpoint's type)
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    with open(hf_hub_download(NAME, "config.json"), encoding="utf-8") as file:
        config = json.load(file)
    writer, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[kind]
    size = config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(size)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(hf_hub_download(NAME, "model.safetensors")).items():
        weight, own = stored.astype(np.float32), kind if stored.ndim == 2 else gguf.GGMLQuantizationType.F32
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves.
            weight = weight.reshape(-1, 2, size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), gguf.quantize(weight, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def murni_tokens(precision, _):
    import murni.torch
    from murni import nn

    model = murni.torch.load(NAME, dtype="float32" if precision == "float32" else "bfloat16")
    model = nn.quantize(model, bits=int(precision)) if precision.isdigit() else model
    return lambda prompt, count: (np.asarray(token).item() for token in model.stream(prompt[None], count))


def llama_tokens(_, path):
    import llama_cpp as llama

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())
    options, size = llama.llama_context_default_params(), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    options.n_ctx, options.n_threads = 1024, len(os.sched_getaffinity(0))
    options.n_threads_batch = options.n_threads
    context = llama.llama_init_from_model(model, options)

    def tokens(prompt, count):
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        for _ in range(count):
            held = (llama.llama_token * len(prompt))(*prompt)  # The batch only points to it.
            status = llama.llama_decode(context, llama.llama_batch_get_one(held, len(held)))
            assert status == 0, status
            prompt = [int(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (size,)).argmax())]
            yield prompt[0]

    return tokens


def measure(contender, precision, path):
    """Tokens a second in decoding and in reading a prompt, and the tokens that were decoded."""
    tokens, text = {"murni": murni_tokens, "llama.cpp": llama_tokens}[contender](precision, path), text_tokens()
    answer, decoding, reading = list(tokens(text[:SHORT], COUNT + 1)), [], []
    for _ in range(2):
        next(stream := tokens(text[:SHORT], COUNT + 1))
        decoding.append(seconds_of(lambda stream=stream: list(stream)))
        reading.append(seconds_of(lambda: list(tokens(text[:LONG], 1))))
    return COUNT / min(decoding), LONG / min(reading), answer


def speed(options):
    print(
        f"{'tokens/s':10}{'decoding: Murni':>16}{'llama.cpp':>10}{'':7}{'prompt: Murni':>16}{'llama.cpp':>10}{'':7}  equal tokens"
    )
    for precision in options.only:
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(path := os.path.join(folder, "model.gguf"), FORMATS[precision])
            runs = [
                ask(sys.executable, __file__, name, precision, path) for name in ("murni", "llama.cpp") * options.rounds
            ]
        line = f"{precision:10}"
        for task in (0, 1):
            ours, theirs = (max(own[task] for own in runs[side::2]) for side in (0, 1))
            line += f"{ours:16.1f}{theirs:10.1f}{ours / theirs:6.2f}x"
        equal = len([*itertools.takewhile(lambda pair: pair[0] == pair[1], zip(runs[0][2], runs[1][2]))])
        print(f"{line}  the first {equal}", flush=True)


def perplexity(options):
    import gguf

    import murni.torch
    from murni import nn, optim

    @murni.jit
    def loss(model, row):
        return optim.softmax_cross_entropy_with_integer_labels(model(row[None]).logits[0, :-1], row[1:]).mean()

    def through_gguf(x):
        kind = gguf.GGMLQuantizationType.Q4_0
        return murni.numpy.asarray(gguf.dequantize(gguf.quantize(np.asarray(x), kind), kind)) if x.ndim == 2 else x

    text, model = text_tokens(), murni.torch.load(NAME)
    rows = [text[start : start + LONG] for start in np.linspace(0, len(text) - LONG, options.passages).astype(int)]
    models = {"float32": model, "8 bits": nn.quantize(model), "4 bits": nn.quantize(model, bits=4)}
    found = {}
    for name, own in (models | {"gguf's Q4_0": murni.tree.map(through_gguf, model)}).items():
        found[name] = np.exp(np.mean([loss(own, row) for row in rows]))
        print(f"perplexity, {name:12}{found[name]:8.3f}{found[name] / found['float32'] - 1:+9.2%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    listed = {"type": lambda text: text.split(","), "metavar": "NAME,..."}
    parser.add_argument("--parts", default=["speed", "perplexity"], **listed)
    parser.add_argument("--only", default=[*FORMATS], **listed)
    parser.add_argument("--rounds", type=int, default=2, help="processes for each contender; the best counts")
    parser.add_argument("--passages", type=int, default=16, help=f"of {LONG} tokens, for the perplexity")
    options = parser.parse_args()
    for part in options.parts:
        {"speed": speed, "perplexity": perplexity}[part](options)


if __name__ == "__main__":
    run(main, measure)
