"""Types, arrays, trees, tracing and the graph IR: what every other layer stands on."""
