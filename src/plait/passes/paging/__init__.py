"""Gives an exported decoder a paged KV cache, which is updated in place.

Each token of a step is its own row of the export's batch. Only attention looks beyond its row, so
only attention is replaced, and the rest of the graph stays whatever the exporter wrote.
"""
