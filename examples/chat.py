"""Chat with a small language model, whose answers appear as it writes them. Needs murni[hub]."""

import argparse
import itertools
import sys

import transformers

import murni.torch
from murni import nn, random


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
    parser.add_argument("--bits", type=int, choices=(8, 4), help="quantise the weights")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 gives the likeliest tokens")
    parser.add_argument("--tokens", type=int, default=256, help="the most tokens of an answer")
    parser.add_argument("--seed", type=int, default=0, help="decides the samples")
    options = parser.parse_args()
    if options.tokens < 1 or not options.temperature >= 0:
        parser.error("--tokens must be at least 1, and --temperature at least 0")
    return options


def pieces(tokenizer, tokens):
    """The text of `tokens` as it grows. A character may take several tokens, so an unfinished one waits."""
    seen, shown, text = [], 0, ""
    for token in tokens:
        seen.append(token.item())
        text = tokenizer.decode(seen, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text[shown:]
            shown = len(text)
    yield text[shown:]


def answer(model, tokenizer, messages, key, options):
    """Print the answer to the last of `messages`, and return it. Ctrl-C cuts it short."""
    prompt = tokenizer.apply_chat_template([messages], add_generation_prompt=True)
    tokens = model.stream(prompt, max_new_tokens=options.tokens, temperature=options.temperature, top_p=0.9, key=key)
    text = ""
    try:
        for piece in pieces(tokenizer, tokens):
            print(piece, end="", flush=True)
            text += piece
    except KeyboardInterrupt:
        pass
    print()
    return text


def main():
    options = parse_options()
    transformers.logging.set_verbosity_error()
    try:
        model = murni.torch.load(options.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError, murni.torch.ConversionError) as error:
        sys.exit(f"Cannot load the model: {error}")
    if tokenizer.chat_template is None:
        sys.exit(f"{options.model} has no chat template. Name a model that was tuned for chat.")
    if options.bits:
        model = nn.quantize(model, bits=options.bits)

    print("An empty line starts a new chat, and Ctrl-D ends the program.")
    messages = []
    for turn in itertools.count():
        try:
            line = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if not line:
            messages = []
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            text = answer(model, tokenizer, asked, random.fold_in(random.key(options.seed), turn), options)
        except ValueError as error:  # Such as a chat that has outgrown the model's positions.
            print(str(error).splitlines()[0], file=sys.stderr)
            continue
        messages = [*asked, {"role": "assistant", "content": text}]


if __name__ == "__main__":
    main()
