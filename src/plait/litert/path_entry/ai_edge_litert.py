"""What the children of a process that has called `install` find. They may be of any Python."""

import importlib
import importlib.util
import os
import sys

if __name__ == "ai_edge_litert":
    del sys.modules[__name__]
    if importlib.util.find_spec("plait"):
        importlib.import_module("plait.litert").install()
    else:
        # The child is of another environment, and gets what it would have got anyway.
        sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
        importlib.import_module(__name__)
