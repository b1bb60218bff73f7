"""Generation with a converted language model. Nothing here needs PyTorch."""
