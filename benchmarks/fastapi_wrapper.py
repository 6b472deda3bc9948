"""The server that users write around ONNX Runtime: `fastapi_wrapper.py SOURCE THREADS CALLS PORT`.

Up to `CALLS` calls run at once, each on `THREADS` threads.
"""

import base64
import sys
import threading

import uvicorn
from embedders import onnxruntime
from fastapi import FastAPI
from pydantic import BaseModel

source, threads, calls, port = sys.argv[1:]
app, encode, turns = FastAPI(), onnxruntime(source, int(threads)), threading.Semaphore(int(calls))


class Asked(BaseModel):
    input: str


@app.get("/health")
def health() -> None:
    pass


@app.post("/v1/embeddings")
def embeddings(asked: Asked) -> dict:
    with turns:
        (vector,) = encode([asked.input], 1)
    return {"data": [{"embedding": base64.b64encode(vector.tobytes()).decode()}]}


uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False)
