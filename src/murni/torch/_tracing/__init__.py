"""From a PyTorch module to a program: a tree of calls, each a list of pure steps."""
