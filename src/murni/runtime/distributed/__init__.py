"""Jobs of several processes: joining one, exchanging data, and ending it when a process fails."""
