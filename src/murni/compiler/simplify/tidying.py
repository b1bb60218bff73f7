"""All the simplifier's rules as one pass."""

import os

from murni.compiler.rewriting import Rules
from murni.compiler.simplify import algebra, contractions, loops, masks, updates, views
from murni.compiler.simplify.partial_sorts import narrow_sorts
from murni.compiler.simplify.pruning import prune
from murni.core.graph import Graph
from murni.core.verify import verify

simplify = Rules(views.RULES, algebra.RULES, masks.RULES, contractions.RULES, updates.RULES, loops.RULES)


def tidy(graph: Graph) -> Graph:
    """The passes that suit every device."""
    graph = narrow_sorts(prune(simplify(prune(graph))))
    if os.environ.get("MURNI_VERIFY"):
        verify(graph)
    return graph
