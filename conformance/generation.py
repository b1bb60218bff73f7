"""Generate with four pretrained models, and compare greedy and beam tokens with those of transformers.

Each input is given alone and in batches that are padded on either side. transformers gets each alone.
"""

import argparse
import sys

import numpy as np
import transformers

import murni.torch

QUESTIONS = ["What is the capital of France?", "Write two sentences about how bees make honey, for a child.", "Hi!"]
OPENINGS = ["The history of the city began when", "In a study of bees that was published last week, scientists", "She"]
TASKS = [
    "translate English to German: The house is wonderful.",
    "summarize: The river rose all night, and by morning the lower town stood in water. Nobody was hurt, but the "
    "bridge will stay closed until engineers have looked at it.",
    "translate English to French: Thanks",
]
NEW_TOKENS = 24


def chats(tokenizer):
    turns = [[{"role": "user", "content": text}] for text in QUESTIONS]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)


def sounds():
    """Of different lengths: a rising tone, a chord that beats, and noise."""
    times = [np.arange(seconds * 16000) / 16000 for seconds in (2, 9, 5)]
    chord = sum(np.sin(2 * np.pi * pitch * times[1]) for pitch in (220, 277, 330)) * np.sin(6 * times[1]) ** 2
    return [0.3 * np.sin(900 * times[0] ** 2), 0.2 * chord, np.random.default_rng(0).normal(0, 0.1, len(times[2]))]


MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (transformers.AutoModelForCausalLM, chats),
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, lambda _: OPENINGS),
    "google-t5/t5-small": (transformers.AutoModelForSeq2SeqLM, lambda _: TASKS),
    "openai/whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, lambda _: sounds()),
}


def encoded(processor, items, side="right"):
    if isinstance(items[0], str):
        processor.pad_token = processor.pad_token or processor.eos_token
        return processor(items, padding=True, padding_side=side, return_tensors="pt")
    return processor(items, sampling_rate=16000, return_attention_mask=True, return_tensors="pt")


def answers(module, inputs, rows):
    """What follows each prompt, up to its end token."""
    start, end = 1 if module.config.is_encoder_decoder else inputs["input_ids"].shape[1], module.config.eos_token_id
    rows = [row[start:] for row in rows.tolist()]
    return [row[: row.index(end) + 1] if end in row else row for row in rows]


def check(name):
    cls, make_items = MODELS[name]
    module, model = cls.from_pretrained(name, dtype="float32"), murni.torch.load(name)
    processor = transformers.AutoProcessor.from_pretrained(name)
    items, is_right = make_items(processor), True
    singles = [encoded(processor, [item]) for item in items]
    layouts = {"alone": singles} | {f"padded {side}": [encoded(processor, items, side)] for side in ("left", "right")}
    for beams in (1, 3):
        settings = {"max_new_tokens": NEW_TOKENS, "num_beams": beams}
        theirs = [module.generate(**inputs, **settings, return_dict_in_generate=True).sequences for inputs in singles]
        expected = [answers(module, inputs, rows)[0] for inputs, rows in zip(singles, theirs)]
        for layout, batches in layouts.items():
            found = [row for inputs in batches for row in answers(module, inputs, model.generate(inputs, **settings))]
            is_right &= found == expected
            verdict = f"{sum(map(len, found))} tokens, equal" if found == expected else f"{found} is not {expected}"
            print(f"{name}, {beams} beam(s), {layout}: {verdict}", flush=True)
        print(f"  {processor.decode(expected[0], skip_special_tokens=True)!r}")
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), metavar="NAME", help="other models are passed over")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = [name for name in parser.parse_args().names if name in MODELS and not check(name)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
