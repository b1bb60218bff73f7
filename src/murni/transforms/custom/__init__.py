"""Functions whose author supplies their derivative, transpose or batching rule."""
