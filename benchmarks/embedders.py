"""Three ways from texts to vectors, each as its users would write it, and importing only that.

As a script, `embedders.py ENGINE SOURCE THREADS` is a whole process up to its first result, of
which it prints a sum. `SOURCE` is a folder or the name of a repository on the hub.
"""

import os
import sys
from collections.abc import Callable

import numpy as np

# Takes the texts and the size of a batch.
Encode = Callable[[list[str], int], np.ndarray]
# That of all-MiniLM-L6-v2, whose export does not state it.
LIMIT = 256


def plait(source: str, threads: int, precision: str = "f32") -> Encode:
    from plait.tasks import Embedder

    address = source if os.path.isdir(source) else f"hf://{source}"
    embedder = Embedder(address, threads=threads, precision=precision)
    return lambda texts, _: embedder.encode(texts)


def onnxruntime(source: str, threads: int, file: str = "onnx/model.onnx") -> Encode:
    import onnxruntime
    from tokenizers import Tokenizer

    def path(name: str) -> str:
        if os.path.isdir(source):
            return os.path.join(source, name)
        from huggingface_hub import hf_hub_download

        return hf_hub_download(source, name)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path(file), options)
    tokenizer = Tokenizer.from_file(path("tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(LIMIT)

    def encode(texts: list[str], batch_size: int) -> np.ndarray:
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([-len(each) for each in tokens])
        sums = []
        for start in range(0, len(order), batch_size):
            rows = [tokens[index] for index in order[start : start + batch_size]]
            mask = np.arange(len(rows[0])) < np.array([[len(row)] for row in rows])
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate(rows)
            feeds = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
            (states,) = session.run(None, feeds | {"token_type_ids": np.zeros_like(ids)})
            sums.append((mask[:, None].astype(np.float32) @ states)[:, 0])
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return encode


def sentence_transformers(source: str, threads: int) -> Encode:
    import torch
    from sentence_transformers import SentenceTransformer
    from transformers.utils import logging

    logging.disable_progress_bar()
    torch.set_num_threads(threads)
    model = SentenceTransformer(source, device="cpu")
    return lambda texts, batch_size: model.encode(texts, batch_size=batch_size)


ENGINES = {each.__name__: each for each in (plait, onnxruntime, sentence_transformers)}

if __name__ == "__main__":
    engine, source, threads = sys.argv[1:]
    vectors = ENGINES[engine](source, int(threads))(["How soon does the first vector come?"], 1)
    print(np.abs(vectors).sum(dtype=float))
