"""From graph to graph: the rewrites that suit a CPU."""
