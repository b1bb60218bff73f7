"""A scatter's updates are sorted into bins by destination, and each task applies those of one bin.

The sort is stable, so every place gets its updates in the same order as before.

    for i < 100000 in order, j < 64: table[64*index[i] + j] add= u[64*i + j]
    ->
    places, items, starts = the updates, sorted by index[i] // 256
    in parallel, task < 40:
      for starts[task] <= k < starts[task + 1] in order, j < 64: table[places[k] + j] add= u[64*items[k] + j]
"""

from dataclasses import replace
from typing import NamedTuple

from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.axes import normalised
from murni.compiler.cpu.ir.buffer import Buffer
from murni.compiler.cpu.ir.nest import Output, Sources, Step, nest_of
from murni.compiler.cpu.ir.nodes import Axis, Value
from murni.compiler.cpu.ir.program import Kernel, Program
from murni.compiler.cpu.passes.counting_sort import Payload, counting_sort
from murni.compiler.cpu.passes.scatters.updates import Places, Updates
from murni.core import dtypes


class Binning(NamedTuple):
    """All that decides how updates are sorted."""

    places: Places
    shift: int
    bins: int
    value: Value | None  # An update of one element moves along, since it would be slow to fetch later.


class Bins(NamedTuple):
    starts: Buffer
    places: Buffer
    payloads: Buffer  # The values, or else the numbers of the updates.


def binning_for(updates: Updates, cycles: float) -> Binning | None:
    """None unless binning at most doubles the work, so that two cores lose nothing, and gives tasks enough."""
    corner = updates.places.corner
    least = max(
        (corner.high + 1) // min(cost_model.wanted_tasks(cycles), cost_model.MANY_TASKS),
        cost_model.FALSE_SHARING_BYTES,
        updates.row_offset.high,
    )
    shift = least.bit_length() - 1
    if (
        cycles < updates.length * cost_model.BINNING_CYCLES
        or (bins := (corner.high >> shift) + 1) < cost_model.FEW_TASKS
    ):
        return None
    return Binning(updates.places, shift, bins, None if updates.row else updates.value)


def sort_into_bins(program: Program, binning: Binning, sources: Sources) -> tuple[list[Step], Bins]:
    item, new, dropped = binning.places.item, program.new_buffer, binning.bins << binning.shift
    unsorted, places = (new(dtypes.int32, item.extent, (0, dropped)) for _ in range(2))
    value = binning.value or ex.as_value(item, dtypes.int32)
    payloads = new(value.dtype, item.extent, None if binning.value else (0, item.high))
    store = normalised(nest_of([item], Output(unsorted, item, binning.places.of(item, dropped)), sources=sources))
    sort, starts = counting_sort(
        program,
        item.extent,
        binning.bins + 1,
        lambda number: ex.as_index(ex.load(unsorted, number)) // (1 << binning.shift),
        [
            Payload(places, lambda number: ex.load(unsorted, number)),
            Payload(payloads, lambda number: ex.substituter({item: number})(value)),
        ],
        sources,
    )
    return [store, *sort], Bins(starts, places, payloads)


def by_bins(updates: Updates, binning: Binning, bins: Bins, cycles: float) -> Kernel:
    task, position = Axis("task", binning.bins), updates.places.item
    value = ex.load(bins.payloads, position)
    if not binning.value:
        value = ex.substituter({position: ex.as_index(value)})(updates.value)
    span = ex.as_index(ex.load(bins.starts, task)), ex.as_index(ex.load(bins.starts, task + 1))
    place = ex.as_index(ex.load(bins.places, position))
    return Kernel(
        (task,), [normalised(replace(updates.applied(updates.table, position, place, value), span=span))], cycles
    )
