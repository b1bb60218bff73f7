"""The ordered list of passes, from a closed graph to machine code."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from murni.compiler.cpu.graph import legalize
from murni.compiler.cpu.graph.dot_instructions import pair_products
from murni.compiler.cpu.graph.long_scatters import widen_long_scatters
from murni.compiler.cpu.graph.reorder_reads import read_before_updating
from murni.compiler.cpu.ir import expr
from murni.compiler.cpu.ir.nest import Program
from murni.compiler.cpu.llvm.module import Module, emit
from murni.compiler.cpu.lower.bufferize import lower
from murni.compiler.cpu.passes.copy_elision import remove_copies
from murni.compiler.cpu.passes.merge import merge_nests
from murni.compiler.cpu.passes.pack import pack_operands
from murni.compiler.cpu.passes.reorder import advance_results
from murni.compiler.cpu.passes.tile import form_kernels
from murni.compiler.cpu.target import Target
from murni.compiler.partition.overlap import overlap
from murni.compiler.simplify.complexes import split_complex
from murni.compiler.simplify.pruning import prune
from murni.compiler.simplify.tidying import simplify
from murni.core.collector import collecting_rarely
from murni.core.errors import VerificationError
from murni.core.graph import Graph
from murni.core.verify import verify
from murni.runtime.native import loader
from murni.runtime.native.executable import Image

_GIL_CYCLES = 20_000  # A shorter call keeps the GIL: taking it back could cost more than the call.

Observer = Callable[[str, Any], None]


def graph_passes(target: Target) -> list[tuple[str, Callable[[Graph], Graph]]]:
    passes: list[tuple[str, Callable[[Graph], Graph]]] = [
        ("prune", prune),
        ("split complex numbers", split_complex),
        ("simplify", simplify),
        ("prune again", prune),
        ("widen long scatters", widen_long_scatters),
        ("suit the CPU", legalize.suit_cpu),
        ("read before updating", read_before_updating),
    ]
    passes += [("pair bfloat16 products", pair_products)] * target.multiplies_pairs
    passes += [("choose multiply-adds", legalize.choose_multiply_adds)] * target.has_fma
    return passes + [("hide latency", overlap)]


def plan_steps(
    graph: Graph, constants: int, donated: Sequence[bool], target: Target, observe: Observer = lambda *_: None
) -> tuple[Program, dict[int, int]]:
    """Every stage but the last; `observe` gets the program after each. Also says which outputs reuse which inputs."""
    sizes = [type.nbytes for type in graph.output_types]
    for name, run in graph_passes(target):
        graph = run(graph)
        if sizes != [type.nbytes for type in graph.output_types]:  # Native code would write outside its results.
            raise VerificationError(f"The pass {name!r} changed the results to {graph.output_types}.")
        if os.environ.get("MURNI_VERIFY"):
            verify(graph)
        observe(name, graph)
    with loader.lock:
        expr.forget()
        program = lower(graph, constants)
        observe("lower", program)
        reused = remove_copies(program, donated)
        observe("remove copies", program)
        advance_results(program)
        merge_nests(program)
        observe("merge nests", program)
        pack_operands(program, target)
        observe("pack operands", program)
        form_kernels(program, target)
        observe("form kernels", program)
        return program, reused


def translate(
    graph: Graph,
    constants: int,
    donated: Sequence[bool],
    target: Target,
    publish: Callable[[str], None],
    observe: Observer = lambda *_: None,
) -> tuple[Module, dict[int, int]]:
    """`plan_steps`, and then the program's LLVM modules, which go to `publish`."""
    with loader.lock:
        program, reused = plan_steps(graph, constants, donated, target, observe)
        return emit(program, target, publish), reused


def build(
    graph: Graph, constants: int, donated: Sequence[bool], target: Target, observe: Observer = lambda *_: None
) -> Image:
    with collecting_rarely(), loader.Assembler(target.processor) as assembler:
        module, reused = translate(graph, constants, donated, target, assembler.add, observe)
        objects, arena = assembler.finish(), module.arena
    long = module.cycles > _GIL_CYCLES
    return Image(objects, module.frame_slots, arena.size, arena.scratch, long, [*reused.items()], module.transfers)
