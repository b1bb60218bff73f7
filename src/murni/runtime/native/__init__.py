"""Loading and running machine code in this process: its cache, its memory and its threads."""
