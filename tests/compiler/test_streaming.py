"""Wide products are computed tile by tile, in memory that grows with their sides, and masks save their work."""

import numpy as np
import pytest
from combinations.guards import guard_pages
from compiler.harness import array, assert_close, eagerly, normal, run_for, traced, translated

import murni
import murni.numpy as mnp
from murni import lax, nn, random
from murni.compiler.cpu import cost_model, pipeline, target
from murni.compiler.cpu.ir.program import Kernel, Loop


def floats(*shape):
    return mnp.broadcast_to(mnp.float32(0), shape)


def arena_bytes(function, *arguments):
    return translated(function, *arguments).module.arena.size


@pytest.fixture(params=["by strips", "by tiles"])
def small_tiles(request, monkeypatch):
    sizes = {"STREAMED_BYTES": 4096, "STREAMED_COLUMNS": 32, "STREAMED_GROWTH": 4, "STRIP_MULTIPLE": 4}
    sizes |= {"STRIP_ROWS": 8, "SHARED_STRIP_ROWS": 16, "STRIP_TILE_COLUMNS": 12, "OWN_SUMS_TASKS": 5, "MANY_TASKS": 3}
    for name, value in (sizes | {"FEW_TASKS": 2 if request.param == "by strips" else 1000}).items():
        monkeypatch.setattr(cost_model, name, value)


def check(function, *arguments, tolerance=1e-4):
    assert any(op.primitive.name in ("scan", "while") for op in streamed(function, *arguments).ops)
    with guard_pages(at_start=False):
        assert_close(run_for(target.host(), function, *arguments), eagerly(function, *arguments), tolerance)


def streamed(function, *arguments):
    graph = pipeline.close_for(traced(function, *arguments), target.host()).graph
    for _, rewrite in pipeline.graph_passes(target.host()):
        graph = rewrite(graph)
    return graph


def attention(q, k, v, hide=lambda scores: scores):
    return mnp.einsum("hqk,hkd->hqd", nn.softmax(hide(mnp.einsum("hqd,hkd->hqk", q, k) / 2)), v)


def gradient(function, count=3):
    """The loss mixes all rows, so that the backward pass needs a sweep of its own."""
    return murni.value_and_grad(lambda *xs: mnp.sin(mnp.cumsum(function(*xs), 1)).sum(), tuple(range(count)))


def causal(scores):
    return mnp.tril(mnp.ones(scores.shape[-2:], bool))


def window(scores):
    return abs(mnp.arange(scores.shape[-2])[:, None] - mnp.arange(scores.shape[-1])) < 9


HIDINGS = {
    "nothing": lambda s: s,
    "causal": lambda s: mnp.where(causal(s), s, -mnp.inf),
    "capped in a window": lambda s: mnp.where(~window(s), -1e9, 5 * mnp.tanh(s / 5)),
    "added": lambda s: s + mnp.where(causal(s), 0, mnp.finfo(s.dtype).min),
    "a weak penalty": lambda s: mnp.where(causal(s), s, -3),
    "a sliced table": lambda s: mnp.where(mnp.tril(mnp.ones((70, 70)))[:53, :50] == 0, -mnp.inf, s),
    "a relative bias": lambda s: s + normal(2, 103)[:, 50 + mnp.arange(53)[:, None] - mnp.arange(50)],
    "rows hidden whole": lambda s: mnp.where(causal(s) & (mnp.arange(s.shape[-1]) > 20), s, -1e9),
}


@pytest.mark.parametrize("hiding", HIDINGS)
def test_attention_and_its_gradient(hiding, small_tiles):
    arguments = [normal(2, length, 4, seed=seed) for seed, length in enumerate((53, 50, 50))]
    check(gradient(lambda q, k, v: attention(q, k, v, HIDINGS[hiding])), *arguments)


def test_the_library_function_with_groups_padding_and_a_bias(small_tiles):
    def attend(q, k, v, bias, lengths):
        return nn.dot_product_attention(q, k, v, bias, is_causal=True, key_value_seq_lengths=lengths)

    arguments = [normal(2, 48, heads, 4, seed=seed) for seed, heads in enumerate((4, 2, 2))]
    check(gradient(attend), *arguments, normal(1, 4, 48, 48), array(np.int32([48, 17])))


def test_dropout_draws_the_same_bits(small_tiles):
    def attend(q, k, v):
        weights = nn.softmax(q @ k.mT)
        return mnp.where(random.bernoulli(random.key(3), 0.8, weights.shape), weights / 0.8, 0) @ v

    check(gradient(attend), *(normal(2, 45, 4, seed=seed) for seed in range(3)))


def test_skipping_never_changes_an_answer(small_tiles):
    """Hidden elements count if a value there is not finite, or if the scores outweigh the penalty."""

    def attend(q, k, v, mask):
        return attention(q, k, v, lambda s: s + mask)

    q, k, v = (np.asarray(normal(2, 48, 4, seed=seed)) for seed in range(3))
    mask = array(np.where(np.tri(48), 0, -2e4).astype(np.float32))
    assert any(op.primitive.name == "while" for op in streamed(attend, *map(array, (q, k, v)), mask).ops)
    spoilt, compiled = v.copy(), murni.jit(attend)
    spoilt[1, 47, 2] = np.inf
    for own in [(q, k, v), (q, k, spoilt), (q, k * np.float32(np.where(np.arange(48) > 40, 1e5, 1)[:, None]), v)]:
        arguments = [*map(array, own), mask]
        assert_close(compiled(*arguments), eagerly(attend, *arguments))


LOSSES = {
    "take_along_axis": lambda x, y: -mnp.take_along_axis(nn.log_softmax(x), y[..., None], -1).mean(),
    "flat indexing": lambda x, y: (nn.logsumexp(x := x.reshape(-1, 70), 1) - x[mnp.arange(y.size), y.ravel()]).mean(),
    "one_hot": lambda x, y: mnp.sqrt(-(nn.one_hot(y, 70) * nn.log_softmax(x)).sum()),
    "shifted": lambda x, y: -mnp.take_along_axis(nn.log_softmax(x[:, :-1]), y[:, 1:, None], -1).mean(),
    "with accuracy": lambda x, y: nn.logsumexp(x, -1).mean() * (1 + (x.argmax(-1) == y).mean()),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_product_and_its_softmax_loss(loss, small_tiles):
    labels = array(np.random.default_rng(0).integers(0, 70, (7, 6), np.int32))
    step = murni.value_and_grad(lambda w, b, h, y: LOSSES[loss](h @ w.T + b, y), (0, 1, 2))
    check(step, normal(70, 5), normal(70), normal(7, 6, 5), labels)


def clip_loss(s):
    return mnp.diag(nn.log_softmax(s, 0)).mean() + mnp.diag(nn.log_softmax(s, 1)).mean()


REGIONS = {
    "a product with itself": lambda s: ((mnp.tanh(s).T @ mnp.tanh(s)) ** 2).sum() + ((s @ s.T) ** 2).sum(),
    "a maximum in two sweeps": lambda s: ((0.3 * s + s[0]).max(0) ** 2).mean() + ((0.3 * s) ** 2).mean(),
    "a maximum with a bias": lambda s: ((0.3 * s + normal(64)).max(0) ** 2).mean() + ((0.3 * s) ** 2).mean(),
    "both softmaxes": clip_loss,
    "nearest neighbours": lambda s: s.min(0).mean() + s.min(1).mean(),
    "integers": lambda s: s.sum() * ((s > 0).astype(mnp.int32) + mnp.arange(64)).sum(1).mean(),
    "bits": lambda s: (
        s.sum()
        + mnp.bitwise_and.reduce((s > 0).astype(mnp.int32) + 5, 0).sum()
        + mnp.logical_xor.reduce(s > 0, 1).sum()
    ),
}


@pytest.mark.parametrize("small_tiles", ["by strips"], indirect=True)
@pytest.mark.parametrize("region", REGIONS)
def test_other_regions_are_right_whether_streamed_or_not(region, small_tiles):
    step, arguments = (
        murni.value_and_grad(lambda x, y: REGIONS[region](x @ y.T), (0, 1)),
        (normal(64, 5), normal(64, 5, seed=1)),
    )
    assert_close(run_for(target.host(), step, *arguments), eagerly(step, *arguments))


def test_half_precision_sums_in_float32(small_tiles):
    arguments = [normal(2, 64, 4, seed=seed).astype(mnp.bfloat16) for seed in range(3)]
    check(lambda q, k, v: attention(q, k, v, HIDINGS["causal"]), *arguments, tolerance=1e-2)


def test_effects_keep_their_order(small_tiles, capsys):
    def printing(q, k):
        scores = q @ k.T
        murni.debug.print("{}", scores.max().round())
        murni.debug.print("second")
        return mnp.exp(scores).sum(0)

    murni.jit(printing)(q := normal(60, 4), k := normal(64, 4))
    assert capsys.readouterr().out.split() == [str((q @ k.T).max().round()), "second"]


def test_memory_grows_with_the_length_and_not_its_square():
    def layers(q, k, v):
        for _ in range(2):
            q = q + attention(q, k, v, HIDINGS["causal"])
        return q

    short, long = (arena_bytes(gradient(layers), *[floats(8, length, 64)] * 3) for length in (4096, 16384))
    assert long < 4.5 * short < 4.5 * 8 * 4096 * 4096 * 4 / 3


def stack_of_layers(length, width):
    keys = random.split(random.key(0), 3)
    stack = nn.Stack([nn.MultiheadAttention(2, width, causal=True, dropout_p=0.1, key=key) for key in keys])
    leaves, structure = murni.tree.flatten(stack)

    def step(x, *leaves):
        return murni.grad(lambda stack: mnp.sin(stack(x, key=random.key(1))).sum())(structure.unflatten(leaves))

    return step, normal(length, width), *leaves


def test_a_scan_over_layers_computes_its_softmax_again(small_tiles):
    check(*stack_of_layers(50, 8))


def test_a_scan_over_layers_stacks_no_scores():
    assert arena_bytes(*stack_of_layers(8192, 32)) < 2 * 8192 * 8192 * 4 / 3


@pytest.mark.parametrize(
    ("loss", "dtype"), [("take_along_axis", "float32"), ("shifted", "float32"), ("shifted", "bfloat16")]
)
def test_the_logits_never_exist_whole(loss, dtype):
    step = murni.grad(lambda w, h, y: LOSSES[loss](h.astype(dtype) @ w.astype(dtype).T, y), (0, 1))
    labels = mnp.broadcast_to(mnp.int32(0), (8, 512))
    assert arena_bytes(step, floats(50257, 256), floats(8, 512, 256), labels) < 4096 * 50257 * 4 / 3


def test_the_steps_of_a_map_are_tasks():
    def steps(xs):
        return lax.map(lambda x: lax.fori_loop(0, 20, lambda _, y: mnp.tanh(y @ x), x), xs)

    program = translated(steps, xs := normal(67, 24, 24) / 5)
    assert max(kernel.tasks for kernel in program.steps(Kernel)) > 16 and not program.steps(Loop)
    assert_close(murni.jit(steps)(xs), eagerly(steps, xs))
