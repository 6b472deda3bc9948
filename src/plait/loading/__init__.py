"""From what the user names to a compiled program: sources, the hub and the compile cache."""
