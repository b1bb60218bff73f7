"""What the stages hand to each other: expressions, loop nests over buffers, and loops over vectors."""
