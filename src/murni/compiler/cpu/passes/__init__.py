"""From loop nests to loop nests."""
