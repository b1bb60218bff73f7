"""From a graph to loop nests."""
