"""LLVM itself: turning IR into an object file for some processor, and loading one into this process."""

import functools
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

lock = threading.RLock()  # One compilation at a time: LLVM's bindings are serial, and so are the compiler's tables.
_names = (f"murni{number}" for number in itertools.count())


class Processor(NamedTuple):
    triple: str
    name: str
    features: str


@functools.cache
def host_processor() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on every system; the processor's name then implies them.
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def llvm_version() -> str:
    return ".".join(map(str, llvm.llvm_version_info))


@functools.cache
def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, opt=2, reloc="pic", codemodel="small")


def _translate(text: str, processor: Processor, assembly: bool) -> Any:
    # The IR arrives vectorised, hoisted and in SSA form, so it goes straight to code generation.
    with lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(processor)
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def object_code(text: str, processor: Processor) -> bytes:
    return _translate(text, processor, assembly=False)


def assembly(text: str, processor: Processor) -> str:
    return _translate(text, processor, assembly=True)


@functools.cache
def _linker() -> Any:
    _machine(host_processor())
    return llvm.create_lljit_compiler(use_jit_link=True)


def load(code: bytes, imports: Mapping[str, int], exports: Sequence[str]) -> Any:
    """Link an object file. The result maps each export to its address, and the code lives as long as it does."""
    with lock:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        return builder.link(_linker(), next(_names))
