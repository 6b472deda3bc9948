"""What `import onnxruntime` finds in the children of a process that has called `install`.

Its folder comes before the real package on their path. It puts another module in its own place in
`sys.modules`, and the import gives that one. A child may be any Python, so the syntax is plain.
"""

import importlib
import importlib.util
import os
import sys

if __name__ == "onnxruntime":
    del sys.modules[__name__]
    if importlib.util.find_spec("plait"):
        importlib.import_module("plait.ort").install()
    else:
        # The child is of another environment, and gets what it would have got anyway.
        sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
        importlib.import_module(__name__)
