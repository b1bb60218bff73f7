"""Jobs of several MPI processes on this machine."""

import os
import re
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import murni
from murni import P, store

JOBS, EXAMPLES = Path(__file__).with_name("jobs"), Path(__file__).parents[2] / "examples"
DATA = np.random.default_rng(0).standard_normal((10, 7), np.float32)


def start(count, *words, launcher=None, **settings):
    command = launcher or [sys.executable, "-m", "murni", "run", "-n", count]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL, "text": True}
    return subprocess.Popen([*map(str, [*command, *words])], env=os.environ | settings, **options)


def finish(process):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    return process.returncode, output


@pytest.fixture(scope="module")
def agreeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return *finish(start(3, JOBS / "agreeing.py", folder, ":", "-n", "a b")), folder / "state.safetensors"


def test_three_processes_agree_with_one(agreeing):
    status, output, _ = agreeing
    assert (status, output) == (0, "printed 0\nchild 1 [':', '-n', 'a b']\n")
    pieces = safetensors.numpy.load_file(agreeing[2])
    np.testing.assert_array_equal(pieces["rows 4:8/10,0:7/7"], DATA[4:8])
    check_state(agreeing[2])


def check_state(path):
    plain = store.load(path)
    np.testing.assert_array_equal(plain["columns"], DATA * 1j)
    expected = murni.random.split(murni.random.key(1), 4)
    np.testing.assert_array_equal(*map(murni.random.key_data, (plain["keys"], expected)))
    layout = murni.NamedSharding(murni.make_mesh((4, 2), ("a", "b")), P("b", "a"))
    loaded, _ = store.load_partial(path, {"rows": murni.ShapeDtypeStruct((10, 7), np.float32, sharding=layout)})
    assert loaded["rows"].sharding == layout
    np.testing.assert_array_equal(loaded["rows"], DATA)
    with pytest.raises(store.CheckpointError, match=r"'rows' is float32\[10,7\] in the file, but int32\[10,7\]"):
        store.load(path, plain | {"rows": murni.device_put(DATA.astype(np.int32), layout)})


def test_a_stored_checkpoint_of_version_2_loads(tmp_path):
    check_state(stored := Path(__file__).with_name("version2.safetensors"))
    for old, new, problem in [(b"rows 4:8/", b"rows 5:9/", "do not make up"), (b"rows 4:8/", b"rows 4;8/", "where")]:
        (tmp_path / "damaged").write_bytes(stored.read_bytes().replace(old, new))
        with pytest.raises(store.CheckpointError, match=problem):
            store.load(tmp_path / "damaged")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "ValueError: the cause"),
        ("all raise", "ValueError: the cause"),
        ("exit", "the cause"),
        ("kill", r"(?i)killed \(signal 9\)"),
        ("differ", r"- process 1: runs program"),
        ("end", "process 1: has reached the end"),
        ("absent", "Process 1 did not arrive within 5 seconds"),
        ("stuck", "Process 0 did not arrive within 5 seconds"),
    ],
)
def test_a_fault_ends_the_job_with_its_cause_shown_once(how, message):
    status, output = finish(start(2, JOBS / "failing.py", how, MURNI_TIMEOUT="5" if "arrive" in message else "120"))
    assert status != 0 and len(re.findall(message, output)) == 1, output


def test_ctrl_c_ends_an_endless_loop_under_plain_mpiexec():
    launcher = [Path(sysconfig.get_path("scripts"), "mpiexec"), "-n", 2, sys.executable]
    process = start(2, JOBS / "failing.py", "interrupt", launcher=launcher)
    assert process.stdout.readline() == "spinning\n"
    process.send_signal(signal.SIGINT)
    status, output = finish(process)
    assert status != 0 and output.count("KeyboardInterrupt") == 1, output


def losses(*flags, count=1, **settings):
    small = ["--layers", 1, "--width", 32, "--context", 16, "--steps", 10]
    status, output = finish(start(count, EXAMPLES / "gpt.py", *small, *flags, **settings))
    assert status == 0, output
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_the_gpt_follows_the_one_device_curve(tmp_path):
    expected, saved = losses(), ("--checkpoint", tmp_path / "gpt.safetensors")
    assert len(expected) == 11
    np.testing.assert_allclose(losses("--parallel", "fsdp", *saved, count=3), expected, atol=2e-3)
    np.testing.assert_allclose(losses(*saved), expected[-1:], atol=2e-3)
    np.testing.assert_allclose(losses(count=2), expected, atol=2e-3)
    np.testing.assert_allclose(losses("--parallel", "2d", MURNI_DEVICES="4"), expected, atol=2e-3)
