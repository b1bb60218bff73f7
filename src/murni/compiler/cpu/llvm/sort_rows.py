"""The body of a sort's function, which applies its method to each row of a task."""

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir.program import Sort, SortMethod
from murni.compiler.cpu.llvm.builder import Builder
from murni.compiler.cpu.llvm.selection import Selection
from murni.compiler.cpu.llvm.sort import sort_by_insertion, sort_by_radix
from murni.compiler.cpu.llvm.sort_network import Network
from murni.compiler.cpu.target import Target


def sort_parameters(sort: Sort) -> list[str]:
    return [*["ptr %keys", "ptr %ranks"][: len(sort.inputs)], "ptr %results", "ptr %scratch", "i64 %first", "i64 %stop"]


def write_sort(w: Builder, sort: Sort, target: Target) -> None:
    taken, period = sort.pitch
    with w.each("%stop", start="%first") as number:
        skipped = w(f"mul i64 {w(f'udiv i64 {number}, {taken}')}, {period - taken}")
        _write_row(w, sort, w(f"add i64 {number}, {skipped}"), target)
        if sort.length * cost_model.sort_height(sort) > cost_model.LOOK_STEPS << 4:
            with w.when(w(f"icmp eq i64 {w(f'urem i64 {number}, {-(-cost_model.LOOK_STEPS // sort.length)}')}, 0")):
                w.look()


def _write_row(w: Builder, sort: Sort, row: str, target: Target) -> None:
    key_bytes, length, count = sort.inputs[0].dtype.itemsize, sort.length, sort.count
    of_keys, of_positions = f"[{length * key_bytes} x i8]", f"[{count} x i32]"
    keys = w.element(of_keys, "%keys", row)
    result = w.element(
        of_keys if sort.method in (SortMethod.NETWORK, SortMethod.MERGE) else of_positions, "%results", row
    )
    match sort.method:
        case SortMethod.NETWORK:
            Network(w, key_bytes, length, count, target).sort(keys, result)
        case SortMethod.MERGE:
            Network(w, key_bytes, length, count, target).merge(result)
        case SortMethod.INSERTION:
            sort_by_insertion(w, keys, result, key_bytes, length, count)
        case SortMethod.RADIX:
            sort_by_radix(w, keys, result, key_bytes, length, count)
        case SortMethod.SELECTION:
            Selection(w, keys, key_bytes, length, target).at_ranks(
                w.element(of_positions, "%ranks", row), result, count
            )
        case SortMethod.PARTITION:
            Selection(w, keys, key_bytes, length, target).smallest(result, count)
