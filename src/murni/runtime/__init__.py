"""What compiled code needs while it runs: threads, memory, loaded code and calls back into Python."""
