"""Fine-tune distilgpt2 on a text file with LoRA, and sample from the tuned model. Needs murni[hub]."""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from text_files import read_text

import murni
import murni.torch
from murni import data, nn, optim, random


def murni_losses(model, batches, options):
    """Train a copy of `model`, and yield it after each step with the loss."""
    optimizer = optim.adamw(options.rate, weight_decay=0.01)

    def loss(model, rows, key):
        logits = model(rows[:, :-1], key=key).logits
        return optim.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    @murni.jit(donate_argnums=(0, 1))
    def step(model, state, rows, key):
        value, gradients = murni.value_and_grad(loss)(model, rows, key)
        updates, state = optimizer.update(gradients, state, model)
        return optim.apply_updates(model, updates), state, value

    state = optimizer.init(model)
    for rows, key in zip(batches.steps(stop=options.steps), random.split(random.key(options.seed), options.steps)):
        model, state, value = step(model, state, rows, key)
        yield model, float(value)


class TorchAdapter(torch.nn.Module):
    def __init__(self, up, down):
        super().__init__()
        self.up, self.down = (torch.nn.Parameter(torch.tensor(np.asarray(x))) for x in (up, down))

    def forward(self, weight):
        return weight + self.up @ self.down


def add_torch_adapters(module, model):
    """Give `module` the adapters that `model` starts with, and freeze the rest."""
    factors = {
        murni.tree_util.keystr(path, simple=True, separator="."): x for path, x in murni.tree.leaves_with_path(model)
    }
    for name, _ in [*module.requires_grad_(False).named_parameters()]:
        if f"{name}.up" in factors:
            layer, _, field = name.rpartition(".")
            adapter = TorchAdapter(factors[f"{name}.up"], factors[f"{name}.down"])
            torch.nn.utils.parametrize.register_parametrization(module.get_submodule(layer), field, adapter)


def torch_losses(module, batches, options):
    """The same training in PyTorch."""
    optimizer = torch.optim.AdamW([x for x in module.parameters() if x.requires_grad], options.rate, weight_decay=0.01)
    for rows in batches.steps(stop=options.steps):
        rows = torch.tensor(np.asarray(rows)).long()
        logits = module(rows[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="in UTF-8 or UTF-16; by default Python's own documentation"
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--steps", type=int, default=20, help="training steps")
    parser.add_argument("--batch", type=int, default=4, help="sequences a step")
    parser.add_argument("--context", type=int, default=64, help="tokens a sequence")
    parser.add_argument("--rate", type=float, default=2e-3, help="AdamW's learning rate")
    parser.add_argument("--rank", type=int, default=8, help="of each adapter")
    parser.add_argument(
        "--adapt", nargs="+", default=["**.*attn", "**.mlp"], metavar="PATTERN", help="what gets adapters"
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the batches, the dropout and the sample")
    parser.add_argument("--prompt", default="The for statement", help="what the tuned model goes on from")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens that it adds")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 gives the likeliest tokens")
    parser.add_argument("--compare", action="store_true", help="train and generate in PyTorch too, without dropout")
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder for the tuned model, as transformers'")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.context, options.rank, options.tokens) < 1 or not options.prompt:
        parser.error(
            "--steps, --batch, --context, --rank and --tokens must be at least 1, and --prompt must not be empty"
        )
    if not options.temperature >= 0:
        parser.error("--temperature must be at least 0")
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists. Name a new folder")
    return options


def main():
    options = parse_options()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = read_text(options.text) if options.text else "\n\n".join(topics.values())
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        config, model = transformers.AutoConfig.from_pretrained(options.model), murni.torch.load(options.model)
    except (OSError, ValueError, murni.torch.ConversionError) as error:
        sys.exit(f"Cannot load the model: {error}")
    tokens, width = np.array(tokenizer(text)["input_ids"], np.int32), options.context + 1
    prompt = tokenizer(options.prompt, return_tensors="pt")["input_ids"]
    if len(tokens) < options.batch * width:
        sys.exit(f"The text has {len(tokens)} tokens, and one batch needs {options.batch * width}. Give a longer one.")
    if max(options.context, prompt.shape[1] + options.tokens) > (most := config.max_position_embeddings):
        sys.exit(f"This model sees at most {most} tokens. Lower --context or --tokens.")
    rows = tokens[: len(tokens) // width * width].reshape(-1, width)
    batches = data.Batches(rows, options.batch, key=random.key(options.seed))

    adapter_key, sample_key = random.split(random.fold_in(random.key(options.seed), 2**31))
    try:
        model = nn.lora(model, *options.adapt, rank=options.rank, key=adapter_key)
    except ValueError as error:
        sys.exit(f"{error}\nGive other patterns with --adapt.")
    print(f"Training {nn.parameter_count(model):,} numbers in adapters")
    expected = None
    if options.compare:
        module = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        add_torch_adapters(module, model)
        expected = torch_losses(module, batches, options)
    model = nn.inference_mode(model, options.compare)  # The two libraries would drop different elements.
    for count, (model, loss) in enumerate(murni_losses(model, batches, options), 1):  # noqa: B020, B007
        print(f"step {count}: loss {loss:.5f}" + (f", PyTorch's {next(expected):.5f}" if expected else ""))

    if options.out:
        murni.torch.save(model, options.out)
    sample = model.generate(prompt, max_new_tokens=options.tokens, temperature=options.temperature, key=sample_key)
    print(tokenizer.decode(sample[0].tolist(), skip_special_tokens=True))
    if options.compare:
        ours = model.generate(prompt, options.tokens).tolist()
        theirs = module.generate(prompt, max_new_tokens=options.tokens, do_sample=False, eos_token_id=None)
        print(f"Without sampling, transformers generates {'the same' if theirs.tolist() == ours else 'other'} tokens")


if __name__ == "__main__":
    main()
