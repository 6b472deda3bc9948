"""`workers=N`: replicas of a model in processes that Plait starts, replaces and ends."""
