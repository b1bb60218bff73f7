"""Communication. Each device is a replica of the program, numbered by its position in the mesh."""

from typing import Any

from murni.compiler.stablehlo.lowering import Lowering, lowers
from murni.compiler.stablehlo.reductions import combiner
from murni.compiler.stablehlo.writing import Value, integer, pairs
from murni.primitives.collectives import Exchange, collective_p


@lowers(collective_p)
def _collective(lower: Lowering, x: Value, exchange: Exchange, **_: Any) -> list[Value]:
    type = exchange.result(x.type)
    return [exchanged(lower, x, exchange) if type.size else lower.zeros(type)]


def exchanged(lower: Lowering, x: Value, exchange: Exchange) -> Value:
    type, kind, groups = exchange.result(x.type), exchange.kind, exchange.groups()
    members, first = pairs(groups, exchange.size), integer(0)
    if kind == "permute":
        routes = [(group[source], group[end]) for group in groups for source, end in exchange.routes()]
        return lower.op("collective_permute", [x], type, source_target_pairs=pairs(routes)) if routes else x
    if kind == "gather":
        row = lower.reshape(x, (1, *x.shape))
        return lower.op("all_gather", [row], type, all_gather_dim=first, replica_groups=members)
    if kind == "all_to_all":
        cuts = {"split_dimension": first, "concat_dimension": first, "split_count": integer(exchange.size)}
        return lower.op("all_to_all", [x], type, replica_groups=members, **cuts)
    if kind == "sum_scatter":
        region, one_row = combiner(lower, "sum", x.dtype), type.with_shape((1, *type.shape))
        row = lower.op("reduce_scatter", [x], one_row, region, scatter_dimension=first, replica_groups=members)
        return lower.reshape(row, type.shape)
    return lower.op("all_reduce", [x], type, combiner(lower, kind, x.dtype), replica_groups=members)
