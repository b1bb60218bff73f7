"""`jit` sees every change to what a function reads from outside, and traces again for no other."""

import argparse
import collections
import contextvars
import dataclasses
import functools
import logging
import operator
import os
import random
import sys
import sysconfig
import threading
import types

import numpy as np
import pytest

import murni
from murni import errors, lax, nn, optim
from murni import numpy as jnp
from murni.transforms.guards.reads import Reads
from murni.transforms.jit.fast_eager import FREQUENT

LARGE = 20_000


def counted(function, **options):
    """The jitted function, and a list with an item for each trace."""
    traces = []

    @functools.wraps(function)
    def wrapper(*args):
        traces.append(1)
        return function(*args)

    return murni.jit(wrapper, **options), traces


def follows(function, change, *args):
    """After `change`, the jitted function agrees with the plain one, on its slow path and its fast one."""
    jitted = murni.jit(function)
    before = [np.asarray(jitted(*args)) for _ in range(3)][-1]
    change()
    right = np.asarray(function(*args))
    assert not np.allclose(before, right)
    for _ in range(3):
        np.testing.assert_allclose(jitted(*args), right, rtol=1e-5)


class Box:
    shared = 1.0

    def __init__(self):
        self.rate, self.items, self.options = 1.0, [1.0, 1.0], {"rate": 1.0, "inner": {"rate": 1.0}}
        self.table, self.child = np.ones(3, np.float32), types.SimpleNamespace(rate=1.0)

    @property
    def doubled(self):
        return 2 * self.rate

    def scaled(self, x):
        return x * self.rate

    @classmethod
    def by_class(cls, x):
        return x * cls.shared

    def __getitem__(self, name):
        return self.options[name]

    def __call__(self, x):
        return self.scaled(x)

    def __rmul__(self, x):
        return x * self.rate


class Derived(Box):
    def scaled(self, x):
        return super().scaled(x) + 1


class Holder:
    def __init__(self, box):
        self.box = box

    def apply(self, x):
        return x * self.box.rate


def helper(x, box):
    alias = box
    return x * alias.rate


def everything(box):
    box.rate = box.items[1] = box.options["rate"] = box.options["inner"]["rate"] = box.child.rate = box.table[1] = 3.0


def through_a_loop(box, x):
    for name, value in box.options.items():
        if name == "rate":
            x = x * value
    return x


def through_a_match(box, x):
    match box:
        case Box(rate=rate):
            return x * rate


def through_a_handler(box, x):
    try:
        return x * box.absent
    except AttributeError:
        return x * box.rate


def through_a_custom_rule(box, x):
    function = murni.custom_jvp(lambda x: x)
    function.defjvp(lambda xs, ts: (xs[0], ts[0] * box.rate))
    return murni.grad(function)(x)


READS = {
    "attribute": lambda box, x: x * box.rate,
    "nested attribute": lambda box, x: x * box.child.rate,
    "list item": lambda box, x: x * box.items[1],
    "last item": lambda box, x: x * box.items[-1],
    "slice": lambda box, x: x * box.items[1:][0],
    "whole list": lambda box, x: x * jnp.array(box.items).sum(),
    "dict item": lambda box, x: x * box.options["inner"]["rate"],
    "get": lambda box, x: x * box.options.get("rate", 5.0),
    "computed key": lambda box, x: x * box.options["".join(["ra", "te"])],
    "keywords": lambda box, x: (lambda rate: x * rate)(**box.options["inner"]),
    "comprehension": lambda box, x: sum([x * item for item in box.items]),
    "generator": lambda box, x: sum(x * one.rate for one in (box, box.child)),
    "loop": through_a_loop,
    "match": through_a_match,
    "handler": through_a_handler,
    "either": lambda box, x: x * (box if x.ndim == 0 else box.child).rate,
    "property": lambda box, x: x * box.doubled,
    "method": lambda box, x: box.scaled(x),
    "call": lambda box, x: box(x),
    "getitem": lambda box, x: x * box["rate"],
    "operator": lambda box, x: x * box,
    "helper": lambda box, x: helper(x, box=box),
    "new object": lambda box, x: Holder(box).apply(x),
    "partial": lambda box, x: functools.partial(helper, box=box)(x),
    "getattr": lambda box, x: x * getattr(box, "ra" + "te".lower()),
    "vars": lambda box, x: x * vars(box)["rate"],
    "array": lambda box, x: (x * box.table).sum(),
    "array in NumPy": lambda box, x: x * float(np.exp(box.table).sum()),
    "element": lambda box, x: x * box.table[1],
    "grad": lambda box, x: murni.grad(helper)(x, box),
    "vmap": lambda box, x: murni.vmap(box.scaled)(x[None])[0],
    "scan": lambda box, x: lax.scan(lambda c, _: (c * box.rate, None), x, length=2)[0],
    "cond": lambda box, x: lax.cond(x > 0, box.scaled, jnp.negative, x),
    "inner jit": lambda box, x: murni.jit(helper)(x, box),
    "custom rule": through_a_custom_rule,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("how", ["captured", "argument", "default", "subclass"])
def test_a_changed_object_gives_the_new_answer(read, how):
    box, x = Derived() if how == "subclass" else Box(), jnp.float32(2)
    function = {"argument": read, "default": lambda x, own=box: read(own, x)}.get(how, lambda x: read(box, x))
    follows(function, lambda: everything(box), *[box] * (how == "argument"), x)


def test_classes_modules_slots_and_the_environment(monkeypatch):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        rate: float = 1.0

    box, module, slotted, options = Box(), types.ModuleType("settings"), Slotted(), argparse.Namespace(rate=1.0)
    module.rate, counts = 1.0, collections.defaultdict(float)
    follows(box.by_class, lambda: monkeypatch.setattr(Box, "shared", 2.0), 1.0)
    follows(lambda x: x * box.shared, lambda: setattr(box, "shared", 5.0), 1.0)
    follows(lambda x: box.scaled(x), lambda: setattr(box, "scaled", jnp.sin), 1.0)
    follows(lambda x: x * module.rate, lambda: setattr(module, "rate", 2.0), 1.0)
    follows(lambda x: x * dataclasses.asdict(slotted)["rate"], lambda: setattr(slotted, "rate", 2.0), 1.0)
    follows(lambda x: x * options.rate, lambda: setattr(options, "rate", 2.0), 1.0)
    follows(lambda x: x * getattr(options, "gain", 1.0), lambda: setattr(options, "gain", 2.0), 1.0)
    follows(lambda x: x + ("a" in counts), lambda: counts["a"], 1.0)
    follows(lambda x: x * len(box.items), lambda: box.items.append(1), 1.0)
    follows(lambda x: x * float(os.environ.get("GAIN", "1")), lambda: monkeypatch.setenv("GAIN", "2"), 1.0)


def test_function_fields_schedules_and_rules():
    settings = {"gain": 1.0}

    def doubled():
        settings["gain"] *= 2

    class Scaled(nn.Module):
        weight: murni.Array
        box: Box

        def __call__(self, x):
            return x * self.weight * self.box.rate

    @murni.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, g: (g * settings["gain"],))
    box, x = Box(), jnp.ones(2)
    model = nn.Sequential([nn.Linear(2, 2, key=murni.random.key(0)), lambda x: x * settings["gain"]])
    optimizer = optim.sgd(lambda step: settings["gain"])
    follows(lambda model, x: model(x), doubled, model, x)
    follows(lambda x: model(x), doubled, x)
    follows(lambda model, x: model(x), lambda: everything(box), Scaled(x, box), x)
    follows(lambda x: optimizer.update(x, optimizer.init(x))[0], doubled, x)
    follows(murni.grad(same), doubled, 1.0)
    inner = murni.jit(same)
    follows(murni.grad(lambda x: inner(x)), doubled, 1.0)


def test_an_installed_package_is_followed_like_any_other(monkeypatch):
    package = types.ModuleType("installed")
    source = "RATE = 1.0\ndef scaled(x):\n    return x * RATE\n"
    exec(compile(source, os.path.join(sysconfig.get_path("purelib"), "installed.py"), "exec"), vars(package))
    follows(lambda x: package.scaled(x), lambda: setattr(package, "RATE", 2.0), 1.0)


def test_what_is_not_read_causes_no_trace():
    box, log = Box(), []

    def function(x):
        log.append(x.shape)
        logging.getLogger("guards").debug(f"tracing at {box.child.rate}")
        murni.debug.callback(lambda: log.append(box.child.rate))
        return murni.grad(helper)(x, box) * box.options["rate"] * box.items[0] * box.table.shape[0]

    jitted, traces = counted(function)
    for step in range(5):
        box.step = box.options["step"] = box.items[1] = box.child.rate = box.table[0] = step
        box.rate = float("1.0")
        log.clear()
        assert jitted(1.0) == 3
    assert len(traces) == 1


def test_a_librarys_bookkeeping_causes_no_endless_tracing():
    class Library:
        def __init__(self):
            self.calls, self.cache, self.table, self.stack = 0, {}, None, []

        def lookup(self, x):
            self.calls += 1
            self.stack.append(x.shape)
            print(f"call {self.calls}")
            if self.table is None:
                self.table = 2.0
            if x.shape not in self.cache:
                self.cache[x.shape] = float(x.size)
            self.stack.pop()
            return x * self.cache[x.shape] * self.table

    library = Library()
    library.lookup(jnp.ones(1))
    jitted, traces = counted(lambda x: library.lookup(x))
    for size in range(2, 12):
        assert jitted(jnp.ones(1)) == 2
        library.lookup(jnp.ones(size))
    assert len(traces) <= 3
    library.table = 3.0
    assert jitted(jnp.ones(1)) == 3


def test_a_counter_or_an_iterator_that_feeds_the_result_advances():
    box, numbers = Box(), iter(range(10))

    def warming(x):
        box.rate += 1
        return x * (1 + (box.rate > 4))

    jitted = murni.jit(warming)
    assert [jitted(1.0) for _ in range(6)] == [1, 1, 1, 2, 2, 2]
    jitted = murni.jit(lambda x: x + next(numbers))
    assert [jitted(0) for _ in range(3)] == [0, 1, 2]


def test_a_librarys_counter_that_changes_no_program_stops_causing_traces():
    library = types.ModuleType("library")
    exec("COUNT = 0\ndef name():\n    global COUNT\n    COUNT += 1\n    return 'layer' + str(COUNT)\n", vars(library))
    jitted, traces = counted(lambda x: {library.name(): x}.popitem()[1])
    assert [jitted(1) for _ in range(6)] == [1] * 6
    assert len(traces) == 2


def test_a_change_that_made_no_difference_is_still_watched():
    box = Box()
    jitted = murni.jit(lambda x: x * max(Box().rate, Holder(box).box.rate, 2.0))
    for rate in (1.0, 1.5, 3.0, 4.0):
        box.rate = rate
        assert jitted(1.0) == max(rate, 2)


def test_rarer_places(monkeypatch):
    class Model(nn.Module):
        weight: murni.Array
        GAIN = 1.0

        def __call__(self, x):
            return x * self.weight * self.GAIN

    def total(scale):
        return (scale * large).sum()

    box, options, variable = Box(), types.SimpleNamespace(rate=1.0), contextvars.ContextVar("rate", default=1.0)
    cached, large, state = functools.cache(Box), np.ones(LARGE), np.zeros(2)
    follows(lambda model: model(1.0), lambda: monkeypatch.setattr(Model, "GAIN", 2.0), Model(jnp.ones(())))
    follows(lambda own, x: x * own.rate, lambda: setattr(options, "rate", 2.0), options, 1.0)
    follows(lambda x: x * cached().rate, lambda: everything(cached()), 1.0)
    follows(lambda x: x * variable.get(), lambda: variable.set(2.0), 1.0)
    follows(lambda x: x * operator.attrgetter("child.rate")(box), lambda: setattr(box.child, "rate", 2.0), 1.0)
    follows(lambda x: getattr(box, "sca" + "led".lower())(x), lambda: setattr(box, "rate", 2.0), 1.0)
    follows(lambda x: total(x) + total(2.0), lambda: large.fill(2), jnp.float32(1))

    def advancing(x):
        state[:] += 1
        return x * state[0]

    jitted = murni.jit(advancing)
    assert [jitted(1.0) for _ in range(3)] == [1, 2, 3]


def test_what_tracing_fills_in_is_guarded_afterwards():
    box = Box()
    box.rate = None

    def function(x):
        if box.rate is None:
            box.rate = 2.0
        return x * box.rate

    follows(function, lambda: setattr(box, "rate", 5.0), 1.0)


def test_a_flag_that_goes_to_and_fro_traces_twice_and_a_counter_warns():
    box = Box()
    jitted, traces = counted(lambda x: x * box.rate)
    for step in range(6):
        box.rate = float(step % 2)
        assert jitted(1.0) == step % 2
    assert len(traces) == 2
    with pytest.warns(errors.RecompilationWarning, match=r"box\.rate, which it reads, changed from"):
        for step in range(2, 10):
            box.rate = float(step)
            assert jitted(1.0) == step


USES = {
    "product": lambda table, i: jnp.ones(len(table)) @ table,
    "lookup": lambda table, i: jnp.asarray(table)[i],
    "transposed": lambda table, i: table.T @ jnp.ones(len(table)),
    "columns": lambda table, i: jnp.sum(table[:, ::2], 0),
    "scan": lambda table, i: lax.scan(
        lambda c, row: (c + row[0], None), jnp.zeros((), table.dtype.char.replace("d", "f").replace("l", "i")), table
    )[0],
    "grad": lambda table, i: murni.grad(lambda w, data: (w * data).sum())(jnp.float32(1), table),
    "vmap": lambda table, i: murni.vmap(lambda row: row.sum() * 2)(table),
    "inner jit": lambda table, i: murni.jit(lambda: jnp.take(table, i, 0))(),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_large_array_is_read_live(use, dtype):
    table = np.ones((LARGE, 4), dtype)
    jitted, traces = counted(lambda i: use(table, i))
    for value in range(2, 6):
        table[7] = value
        np.testing.assert_allclose(jitted(7), use(table, 7), rtol=1e-5)
    assert len(traces) == 1
    ((trace,),) = jitted._traces.variants.values()
    assert not [guard for guard in trace.guards if isinstance(guard.holder, np.ndarray)]


def test_a_large_array_that_numpy_computes_with_is_compared():
    table = np.ones(LARGE, np.float32)
    follows(lambda x: (x * table).sum() + (table * table).sum(), lambda: table.fill(2), jnp.float32(1))
    follows(lambda x: x * np.asarray(jnp.asarray(table)).max(), lambda: table.fill(3), jnp.float32(1))


def test_a_live_array_under_other_transformations_and_with_donation():
    table = np.ones(LARGE)
    jitted = murni.jit(lambda x: x * table, donate_argnums=0)
    for value in (2, 3, 4):
        table[:] = value
        result = jitted(jnp.ones(LARGE) + 0)
        assert murni.grad(lambda x: jitted(x).mean())(1.0) == pytest.approx(value, 1e-5)
        assert murni.vmap(jitted)(jnp.ones(2))[1, 5] == value
        table[:] = 0
        assert result[5] == value


def test_a_live_integer_that_stops_fitting_raises():
    table = np.ones(LARGE, np.int64)
    lookup = murni.jit(lambda i: jnp.asarray(table)[i])
    assert lookup(3) == 1
    table[3] = 2**40
    assert lookup(4) == 1
    with pytest.raises(OverflowError, match="1099511627776"):
        lookup(3)


def test_a_scratch_buffer_keeps_what_it_held_at_each_use():
    scratch = np.zeros(LARGE, np.float32)

    def function(x):
        for value in (1, 2):
            scratch[:] = value
            x = x + jnp.mean(scratch)
        return x

    jitted = murni.jit(function)
    assert [jitted(0.0) for _ in range(3)] == [3] * 3


def test_a_tensor_that_changes():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(2, 2)
    follows(lambda x: x @ layer.weight, lambda: layer.weight.data.add_(1), jnp.ones(2))


def test_a_generator_that_is_drawn_from_is_refused():
    rng, legacy = np.random.default_rng(0), np.random.RandomState(0)
    draws = [rng.normal, lambda: legacy.rand(), lambda: np.random.rand(), lambda: random.random()]
    for draw in draws:
        with pytest.raises(TypeError, match=r"random generator.*key"):
            murni.jit(lambda x, draw=draw: x + draw())(0.0)
        with pytest.raises(TypeError, match=r"random generator.*key"):
            lax.fori_loop(0, 3, lambda i, x, draw=draw: x + draw(), 0.0)
    unused, traces = counted(lambda x: x + (rng.normal() if x.ndim else np.random.default_rng(1).normal()))
    assert unused(0.0) == (rng.normal(), unused(0.0))[1]
    assert len(traces) == 1


def test_a_generator_without_a_seed_draws_anew():
    noisy = murni.jit(lambda x: x + np.random.default_rng().normal())
    assert len({float(noisy(0.0)) for _ in range(4)}) == 4


@pytest.mark.parametrize("derivative", [murni.grad, murni.jacfwd, murni.jacrev])
def test_a_derivative_by_a_plain_object_is_refused(derivative):
    class Model(nn.Module):
        weight: murni.Array
        box: Box

    box, weights = Box(), Box()
    weights.rate = jnp.ones(())
    with pytest.raises(TypeError, match=r"\['box'\].*plain Box.*nn.Module"):
        derivative(lambda p: p["x"] * p["box"].table[0])({"x": 1.0, "box": box})
    with pytest.raises(TypeError, match=r"Model\.box.*plain Box"):
        derivative(lambda model: model.weight * model.box.rate)(Model(jnp.ones(()), weights))
    assert derivative(lambda model: model.weight * model.box.table[0])(Model(jnp.ones(()), box)).weight == 1
    mixed = types.SimpleNamespace(tangent=np.zeros(2, murni.dtypes.float0), rate=jnp.ones(()))
    with pytest.raises(TypeError, match="plain SimpleNamespace"):
        derivative(lambda pair: pair[0] * pair[1].rate)((1.0, mixed))


def test_a_proxy_that_answers_for_every_name_is_guarded():
    class Proxy:
        __slots__ = ("table",)

        def __getattr__(self, name):
            return self.table.get(name, 0.0)

        def __call__(self, x):
            return x * self.rate

    proxy = Proxy()
    proxy.table = {"rate": 2.0}
    for function in (murni.jit(lambda x: x * proxy.rate), murni.jit(lambda x: proxy(x))):
        for proxy.table["rate"] in (2.0, 3.0):
            assert function(1.0) == proxy.table["rate"]


def test_a_thread_local_attribute_is_guarded():
    state = threading.local()
    function = murni.jit(lambda x: x * state.rate)
    for state.rate in (2.0, 3.0):
        assert function(1.0) == state.rate


def test_the_replays_of_a_library_function_add_no_guards():
    def guards():
        reads = Reads(lambda x: [*map(murni.random.normal, [x])], [0], {}, (), lambda *_: False)
        return len(reads.guards), len(reads.data)

    before = guards()
    for _ in range(2 * FREQUENT):
        murni.random.normal(murni.random.key(0), (3, 1, 2))
    assert guards() == before
    assert before == (len(Reads(lambda x: [*map(murni.numpy.shape, [x])], [0], {}, (), lambda *_: False).guards), 0)


@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("eval('rate * x')", "rate = 2.0"),
        ("x * eval(formula)", "box.rate = 2.0"),
        ("x * eval(formula)", "formula = '3.0'"),
        ("x * eval('ra' + str('te'))", "rate = 2.0"),
        ("x * eval(f'{formula} ** 2')", "box.rate = 2.0"),
        ("x * eval(compile(formula, '', 'eval'))", "box.rate = 2.0"),
        ("x * eval(''.join(['b', '.rate']), {'b': box})", "box.rate = 2.0"),
        ("x * eval('rate'.lower(), {}, settings)", "settings['rate'] = 2.0"),
        ("x * eval('rate', settings)", "settings['rate'] = 2.0"),
        ("(lambda b: x * eval('B.RATE'.lower()))(box)", "box.rate = 2.0"),
        ("[exec('y = x * box.rate', globals(), own := {'x': x}), own['y']][1]", "box.rate = 2.0"),
        ("[exec('def f(): return ' + formula, globals(), own := {}), x * own['f']()][1]", "box.rate = 2.0"),
        ("[exec('found.append(%s)' % formula), x * found.pop()][1]", "box.rate = 2.0"),
        ("(lambda b: x * eval('b.rate', globals(), locals()))(box)", "box.rate = 2.0"),
        ("x * eval('rate', None, {'x': x})", "rate = 2.0"),
        ("x * sum(map(eval, ['rate']))", "rate = 2.0"),
        ("x * eval('sum(eval(text) for text in [formula] * 2)')", "box.rate = 2.0"),
        ("x * sys.modules[__name__].rate", "rate = 2.0"),
        ("x * sys.modules.get('settings_of_a_run').box.rate", "box.rate = 2.0"),
        ("x * abs(-1.0)", "abs = lambda _: 2.0"),
    ],
)
def test_indirect_reads(expression, change, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings_of_a_run", module := types.ModuleType("settings_of_a_run"))
    vars(module).update(sys=sys, rate=1.0, box=Box(), formula="box.rate", __file__=__file__)
    vars(module).update(settings={"rate": 1.0}, found=[])
    follows(eval(f"lambda x: {expression}", vars(module)), lambda: exec(change, vars(module)), jnp.ones(3))


@pytest.mark.parametrize("is_loaded_late", [False, True])
def test_a_read_far_inside_another_package(is_loaded_late, monkeypatch):
    library = types.ModuleType("sprawling")
    source = "".join(f"def f{n}(): return f{n + 1}\n" for n in range(900))
    source += "def f900(): return rate\nrate = 1.0\ndef walk(f=f0):\n    while callable(f): f = f()\n    return f"
    exec(source, vars(library))

    def scaled(x):
        if is_loaded_late:
            load()
        import sprawling

        return x * sprawling.walk()

    load = functools.partial(monkeypatch.setitem, sys.modules, "sprawling", library)
    is_loaded_late or load()
    follows(scaled, lambda: setattr(library, "rate", 2.0), jnp.ones(3))


def test_computed_code_is_traced_once_and_a_debugger_still_sees_it():
    seen, outer = [], sys.gettrace()
    jitted, traces = counted(lambda x: eval("x + " + str(1)))
    sys.settrace(debugger := lambda frame, *_: seen.append(frame.f_code.co_filename))
    try:
        assert [jitted(1.0) for _ in range(3)] == [2, 2, 2] and sys.gettrace() is debugger
    finally:
        sys.settrace(outer)
    assert len(traces) == 1 and "<string>" in seen


def test_a_debugger_that_starts_in_a_trace_stays_and_hides_no_read():
    outer, box = sys.gettrace(), Box()

    def scaled(x):
        sys.settrace(debugger)
        return x * eval("BOX.RATE".lower(), {"box": box})

    def debugger(*_):
        return None

    try:
        follows(scaled, lambda: setattr(box, "rate", 2.0), jnp.ones(3))
        sys.settrace(None), murni.jit(scaled)(1.0)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(outer)


def test_computed_code_may_not_draw_from_a_generator():
    names = {"rng": np.random.default_rng(0)}
    with pytest.raises(TypeError, match="drawn from while tracing"):
        murni.jit(lambda x: x * eval("RNG.RANDOM()".lower(), names))(1.0)


def test_an_import_causes_no_trace(monkeypatch):
    jitted, traces = counted(lambda x: x * any(name == "numpy" for name in sys.modules))
    jitted(1.0), monkeypatch.setitem(sys.modules, "newly_imported", types.ModuleType("new")), jitted(1.0)
    assert len(traces) == 1
