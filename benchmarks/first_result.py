"""A whole process, from its start to one result: `first_result.py ENGINE MODEL FEEDS.npz THREADS`.

It imports only what a user's program would. It prints its peak of memory, and the result's size
and sum.
"""

import sys

import numpy as np

engine, path, stored, count = sys.argv[1:]
feeds, threads = dict(np.load(stored)), int(count)
if engine == "plait":
    import plait

    result = plait.load(path, threads=threads)(**feeds)
elif engine == "onnxruntime":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    (result,) = onnxruntime.InferenceSession(path, options).run(None, feeds)
else:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    result = openvino.Core().compile_model(path, "CPU", settings)(feeds)[0]

# Not `ru_maxrss`, which starts from the parent's.
with open("/proc/self/status") as status:
    peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
print(peak * 1024, result.size, np.abs(result).sum(dtype=float))
