"""The CPU back end: from a simplified graph, through loop nests, to LLVM IR."""
