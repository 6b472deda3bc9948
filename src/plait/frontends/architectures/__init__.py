"""Models that are published as weights and a `config.json`, written on the builder."""
