"""The tuner: estimates of each stage, a model of the whole, and optimisers over that."""
