"""Data-parallel training of the open set's GPT in one-thread processes.

processes.py scaling    one process against two, and against PyTorch's DDP over gloo
processes.py overlap    two network namespaces with a rate-limited link (needs root, ip and tc)
processes.py planning   how long partitioning takes for 4 and for 1,024 devices
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time

from measuring import import_jax, seconds_of

MPIEXEC = os.path.join(sysconfig.get_path("scripts"), "mpiexec")
ONE_THREAD = {"MURNI_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
STEPS = 8


def murni_step(overlapped):
    jax = import_jax("murni")
    from open_set import gpt_train

    import murni
    from murni.compiler.partition import overlap

    if not overlapped:  # Every exchange ends before anything else runs.
        overlap._bound_memory = lambda buckets, kind: [setattr(b, "end", b.start) for b in buckets]
    step, (*state, tokens) = gpt_train()
    step, state = jax.jit(step, donate_argnums=(0, 1, 2)), murni.sharding.replicated(state)
    tokens = murni.sharding.data_parallel(tokens)

    def call():
        state[:] = step(*state, tokens)[1:]

    return call


def torch_step():
    import torch
    import torch.nn.functional as F
    from open_set_torch import GPT, adam_step

    class Loss(GPT):
        def forward(self, tokens):
            x = F.embedding(tokens[:, :-1], self.tok) + self.pos
            for block in self.blocks:
                x = block(x)
            return F.cross_entropy((self.norm(x) @ self.tok.T).flatten(0, 1), tokens[:, 1:].flatten())

    rank, size = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
    torch.distributed.init_process_group("gloo", f"file://{os.environ['MEETING']}", rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(Loss(256), gradient_as_bucket_view=True)
    tokens = torch.randint(2048, (8 // size, 257))
    return adam_step(model.parameters(), lambda: model(tokens))


def measure(name):
    call = torch_step() if name == "torch" else murni_step(name == "murni")
    times = [seconds_of(call) for _ in range(STEPS + 2)][2:]
    if os.environ.get("PMI_RANK", "0") == "0":
        print(json.dumps(1e3 * statistics.median(times)))


def step_ms(name, prefixes, **settings):
    """The median step of a job with one process for each prefix of a command."""
    words = [
        word for prefix in prefixes for word in (":", "-n", "1", *prefix, sys.executable, __file__, "measure", name)
    ]
    with tempfile.TemporaryDirectory() as folder:
        settings |= ONE_THREAD | {"MURNI_CACHE_DIR": "", "MEETING": f"{folder}/meeting", "GLOO_SOCKET_IFNAME": "lo"}
        output = subprocess.check_output([MPIEXEC, *words[1:]], env=os.environ | settings, stdin=subprocess.DEVNULL)
    return json.loads(output.splitlines()[-1])


def best_of(rounds, jobs):
    """The jobs take turns."""
    found = [{name: job() for name, job in jobs.items()} for _ in range(rounds)]
    best = {name: min(times[name] for times in found) for name in jobs}
    for name, time_ms in best.items():
        print(f"{name:32} {time_ms:8.1f} ms")
    return best.values()


def scaling(rounds):
    one, two, peer = best_of(
        rounds,
        {
            "one process": lambda: step_ms("murni", [[]]),
            "two processes": lambda: step_ms("murni", [[], []]),
            "two of PyTorch's DDP": lambda: step_ms("torch", [[], []]),
        },
    )
    print(f"two processes are {one / two:.2f} times as fast as one, and {peer / two:.2f} times as fast as DDP")


def command(text):
    subprocess.run(text.split(), check=True)


@contextlib.contextmanager
def two_hosts():
    hosts = [f"murni{os.getpid()}{letter}" for letter in "ab"]
    with contextlib.ExitStack() as made:
        for host in hosts:
            command(f"ip netns add {host}")
            made.callback(command, f"ip netns delete {host}")
        command(f"ip link add wire netns {hosts[0]} type veth peer name wire netns {hosts[1]}")
        for number, host in enumerate(hosts, 1):
            for setting in (f"address add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                command(f"ip -n {host} {setting}")
        for host in hosts:  # MPI gives up on a link that the kernel has not yet marked as running.
            while b"state UP" not in subprocess.check_output(["ip", "-n", host, "link", "show", "wire"]):
                time.sleep(0.1)
        yield hosts


def overlap(rounds):
    network = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "wire", "FI_PROVIDER": "tcp"}
    with two_hosts() as hosts:

        def limited(name, megabits):
            for host in hosts:
                command(f"tc -n {host} qdisc replace dev wire root tbf rate {megabits}mbit burst 128kb latency 200ms")
            return step_ms(name, [["ip", "netns", "exec", host] for host in hosts], **network)

        gradient_bits = 8 * 4 * 3_745_024  # Each of two processes sends as much as one gradient.
        rate = round(gradient_bits / (limited("murni", 100_000) / 2) / 1e3)
        free, serial, hidden = best_of(
            rounds,
            {
                "no limit": lambda: limited("murni", 100_000),
                f"{rate} Mbit/s, no overlap": lambda: limited("serial", rate),
                f"{rate} Mbit/s": lambda: limited("murni", rate),
            },
        )
    share, saved = (serial - free) / serial, (serial - hidden) / (serial - free)
    print(f"communication is {share:.0%} of an unoverlapped step, and overlap hides {saved:.0%} of it")


def planning(rounds):
    jax = import_jax("murni")
    from open_set import gpt_train

    from murni import sharding

    step, (*state, _) = gpt_train()
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)

    def planned(count):
        mesh, began = sharding.AbstractMesh([count], ["data"]), time.perf_counter()
        tokens = sharding.data_parallel(jax.ShapeDtypeStruct((8 * count, 257), "int32"), mesh)
        plans[count] = repr(sharding.plan(step, *sharding.fully_sharded(state, mesh), tokens)).splitlines()[0]
        return 1e3 * (time.perf_counter() - began)

    plans = {}
    best_of(rounds, {f"{count} devices": lambda count=count: planned(count) for count in (4, 1024)})
    print(*plans.values(), sep="\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        sys.exit(measure(sys.argv[2]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("which", choices=("scaling", "overlap", "planning"))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    globals()[options.which](options.rounds)
