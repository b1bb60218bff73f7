"""Models of transformers, from the Hugging Face hub or a folder, and back into a folder."""
