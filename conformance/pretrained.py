"""Convert six pretrained models from Hugging Face, and compare their outputs and gradients with PyTorch's.

Each is converted on one example and checked on another batch size and length, eagerly submodule by submodule and then
compiled. With --port, `murni port` must also succeed on each and give source that is clean under ruff.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
import transformers

import murni
import murni.torch
from murni.torch._sources import find

MODELS = [
    "distilbert/distilgpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "google-t5/t5-small",
    "openai/whisper-tiny",
]


def resized(value):
    """A batch of three, with longer token sequences."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_floating_point():
        return torch.randn(3, *value.shape[1:])
    return torch.cat([value[:, :4], value], 1)[[0, 1, 0]]


def distance(found, expected):
    """Between two lists of arrays, relative to the norm of the second."""
    pairs = [(np.asarray(x, np.float64), y.detach().double().numpy()) for x, y in zip(found, expected, strict=True)]
    return float(np.sqrt(sum(((x - y) ** 2).sum() for x, y in pairs) / sum((y**2).sum() for _, y in pairs)))


def compiled_errors(module, model, inputs):
    expected = module(**inputs)[0]
    seed = torch.randn_like(expected)
    parameters = dict(module.named_parameters())
    gradients = torch.autograd.grad(expected, list(parameters.values()), seed, materialize_grads=True)

    def loss(model, inputs, seed):
        output = model(**inputs)[0]
        return (output * seed).sum(), output

    found, output = murni.jit(murni.grad(loss, has_aux=True))(model, inputs, seed)
    found = murni.torch.state_dict(found)
    return distance([output], [expected]), distance([found[name] for name in parameters], gradients)


def check(name):
    torch.manual_seed(0)
    module, _, example, _ = find(name)
    start = time.perf_counter()
    model = murni.torch.convert(module, (), example)
    seconds, inputs = time.perf_counter() - start, {key: resized(value) for key, value in example.items()}
    report = murni.torch.verify(module, model, (), inputs)
    output, gradient = compiled_errors(module, model, inputs)
    print(f"{name}: converted in {seconds:.0f} s\n  {report}\n  Compiled: output {output:.1e}, gradient {gradient:.1e}")
    return bool(report) and output < 1e-4 and gradient < 1e-3


def check_port(name):
    with tempfile.TemporaryDirectory() as folder:
        commands = ["murni", "port", name, "--out", folder], ["ruff", "check", "--no-cache", folder]
        return all(subprocess.run([sys.executable, "-m", *words], check=False).returncode == 0 for words in commands)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS, metavar="NAME")
    parser.add_argument("--port", action="store_true", help="also run `murni port` on each")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    failed = [name for name in options.names if not check(name) or (options.port and not check_port(name))]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
