"""From one loop nest to loops over vectors."""
