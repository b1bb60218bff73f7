"""Race pretrained models, converted by murni.torch, against PyTorch, and in inference ONNX Runtime and OpenVINO.

    converted.py [--only distilgpt2_train,generation] [--contenders murni,torch] [--dropout]

Every measurement has a process of its own, and the contenders take turns. A training step is the forward pass, the
gradient and AdamW. Dropout is off, so that the answers can be compared, unless --dropout is given. A `single` workload
infers on a batch of one. All compute in float32. Exit status 1: an answer differs from eager PyTorch's.
"""

import argparse
import statistics
import sys
import tempfile

import numpy as np
from measuring import ask, median_seconds, run, seconds_of

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", (4, 128)),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (16, 128)),
    "resnet50": ("microsoft/resnet-50", "AutoModelForImageClassification", (8, 3, 224, 224)),
}
WORKLOADS = [*(f"{name}_{task}" for name in MODELS for task in ("infer", "train")), "generation"]
WORKLOADS += ["minilm_single", "resnet50_single"]
RUNTIMES = ["onnxruntime", "openvino"]  # They only infer.
CONTENDERS = ["murni", "torch", "torch-compile", *RUNTIMES]
PROMPT, NEW_TOKENS, RATE = 16, 64, 1e-5


def load(name, has_dropout):
    """The module, its inputs, and the targets of its loss."""
    import torch
    import transformers

    path, loader, shape = MODELS[name]
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(path)
    if not has_dropout:
        config.update({key: 0.0 for key, p in config.to_dict().items() if "drop" in key and isinstance(p, float)})
    module = getattr(transformers, loader).from_pretrained(path, config=config)
    torch.manual_seed(0)
    if name == "resnet50":
        return module, {"pixel_values": torch.randn(shape)}, torch.randint(1000, shape[:1])
    inputs = {"input_ids": torch.randint(1000, 20000, shape)}
    if name == "distilgpt2":
        return module, inputs | {"use_cache": False}, torch.randint(1000, 20000, shape)
    mask = torch.arange(shape[1]) < torch.randint(shape[1] // 2, shape[1] + 1, (shape[0], 1))
    return module, inputs | {"attention_mask": mask.long()}, torch.randint(config.hidden_size, shape[:1])


def scores(output):
    """What the loss takes as logits: for the sentence encoder, its mean embedding."""
    return output["logits"] if "logits" in output else output["last_hidden_state"].mean(1)


def prepare_torch(module, inputs, targets, task, is_compiled):
    import torch

    wrap = torch.compile if is_compiled else lambda function: function
    if task == "generate":
        prompt, options = inputs["input_ids"][:1, :PROMPT], {"do_sample": False, "eos_token_id": None}
        module.forward = wrap(module.forward)
        options |= {"cache_implementation": "static"} if is_compiled else {}
        return lambda: module.generate(prompt, max_new_tokens=NEW_TOKENS, **options)
    if task == "infer":
        return torch.inference_mode()(lambda forward=wrap(module): forward(**inputs)[0])  # noqa: B008

    @wrap
    def loss():
        return torch.nn.functional.cross_entropy(scores(module(**inputs)).flatten(0, -2), targets.flatten())

    optimizer = torch.optim.AdamW(module.train().parameters(), RATE, fused=True)

    def step():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def prepare_runtime(module, inputs, contender):
    """From PyTorch's own export, with fixed shapes."""
    import torch

    threads, arrays = torch.get_num_threads(), {name: x.numpy() for name, x in inputs.items()}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        torch.onnx.export(module.eval(), (), path, kwargs=inputs, input_names=[*inputs], verbose=False)
        if contender == "openvino":
            import openvino

            # It would otherwise compute in bfloat16 where the processor has that.
            settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
            request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
            return lambda: request.infer(arrays)[0]
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        return lambda: session.run(None, arrays)[0]


def prepare_murni(module, inputs, targets, task):
    import murni
    import murni.torch
    from murni import nn, optim, random

    if task == "generate":
        decoder, generate = murni.torch.convert_decoder(module), murni.jit(murni.torch.generate, static_argnums=2)
        prompt = murni.numpy.asarray(inputs["input_ids"][:1, :PROMPT])
        return lambda: generate(decoder, prompt, NEW_TOKENS).block_until_ready()
    model = murni.torch.convert(module.train(task == "train"), (), inputs)
    arrays = {name: murni.numpy.asarray(x) for name, x in inputs.items() if not isinstance(x, bool)}
    if task == "infer":
        forward = murni.jit(lambda model, arrays: model(**arrays)[0])
        return lambda: forward(model, arrays).block_until_ready()
    optimizer, targets = optim.adamw(RATE, weight_decay=0.01), murni.numpy.asarray(targets)

    def loss(model, state, arrays, targets, key):
        output, state = model(**arrays, state=state, key=key) if state else (model(**arrays, key=key), state)
        return optim.softmax_cross_entropy_with_integer_labels(scores(output), targets).mean(), state

    @murni.jit(donate_argnums=0)
    def update(carry, arrays, targets):
        model, state, moments, key = carry
        key, own = random.split(key)
        (value, state), gradients = murni.value_and_grad(loss, has_aux=True)(model, state, arrays, targets, own)
        updates, moments = optimizer.update(gradients, moments, model)
        return (optim.apply_updates(model, updates), state, moments, key), value

    model, state = nn.init_state(model)
    carry = model, murni.tree.map(murni.numpy.copy, state), optimizer.init(model), random.key(0)

    def step():
        nonlocal carry
        carry, value = update(carry, arrays, targets)
        return value.block_until_ready()

    return step


def measure(contender, workload, seconds, has_dropout):
    name, task = ("distilgpt2", "generate") if workload == "generation" else workload.split("_")
    module, inputs, targets = load(name, has_dropout)
    if task == "single":
        inputs, task = {key: x[:1] for key, x in inputs.items()}, "infer"
    if contender in RUNTIMES:
        call = prepare_runtime(module, inputs, contender)
    elif contender == "murni":
        call = prepare_murni(module, inputs, targets, task)
    else:
        call = prepare_torch(module, inputs, targets, task, contender == "torch-compile")
    first = seconds_of(call)
    answer = np.asarray(call()).ravel()  # In training, the loss after one update.
    answer = answer[:: len(answer) // 1000 + 1].tolist()
    return {"first": first, "seconds": median_seconds(call, seconds), "answer": answer}


def agree(found, expected, workload):
    tolerance = {"train": 2e-3, "infer": 1e-4, "single": 1e-4}.get(workload.partition("_")[2], 0)
    return np.linalg.norm(np.subtract(found, expected)) <= tolerance * np.linalg.norm(expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    listed = {"type": lambda text: text.split(","), "metavar": "NAME,..."}
    parser.add_argument("--only", default=WORKLOADS, help=", ".join(WORKLOADS), **listed)
    parser.add_argument("--contenders", default=CONTENDERS, **listed)
    parser.add_argument("--seconds", type=float, default=4, help="of timing in each process")
    parser.add_argument("--rounds", type=int, default=1, help="processes for each contender; the best counts")
    parser.add_argument("--dropout", action="store_true")
    options = parser.parse_args()
    if unknown := {*options.only, *options.contenders} - {*WORKLOADS, *CONTENDERS}:
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    ratios, is_sound = [], True
    print(f"{'ms (first call, s)':20}{''.join(f'{name:>20}' for name in options.contenders)}{'speed-up':>10}")
    for workload in options.only:
        has_export = workload.startswith(("minilm", "resnet50")) and not workload.endswith("train")
        runs = {name: [] for name in options.contenders if has_export or name not in RUNTIMES}
        for name in [*runs] * options.rounds:
            runs[name].append(ask(sys.executable, __file__, name, workload, options.seconds, options.dropout))
        best = {name: min(results, key=lambda result: result["seconds"]) for name, results in runs.items()}
        figures = {name: f"{1e3 * result['seconds']:.1f} ({result['first']:.0f})" for name, result in best.items()}
        cells = [figures.get(name, "") for name in options.contenders]
        line = f"{workload:20}{''.join(f'{cell:>20}' for cell in cells)}"
        if "murni" in best and len(best) > 1:
            ratio = min(r["seconds"] for name, r in best.items() if name != "murni") / best["murni"]["seconds"]
            line += f"{ratio:10.2f}"
            ratios += [ratio] * (workload != "generation")
        if "torch" in best and not (options.dropout and workload.endswith("train")):
            wrong = [name for name in best if not agree(best[name]["answer"], best["torch"]["answer"], workload)]
            line, is_sound = line + "".join(f"  {name}'s answer differs" for name in wrong), is_sound and not wrong
        print(line, flush=True)
    if ratios:
        print(f"Geometric mean, without generation: {statistics.geometric_mean(ratios):.2f}")
    return 0 if is_sound else 1


if __name__ == "__main__":
    run(main, measure)
