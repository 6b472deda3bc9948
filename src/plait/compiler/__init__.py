"""From an imported graph to a program. `pipeline.py` has the whole flow on one page."""
