"""From loops to LLVM IR."""
