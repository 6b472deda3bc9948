"""Finds the lines of a file that are closest in meaning to a question.

python examples/semantic_search.py examples/sentences.txt "What will the weather be like?"
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import plait
import plait.data
from plait.tasks.postprocessing.pooling import Pool, normalized, pooled
from plait.tasks.text.batching import TextInputs

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def embed(texts, tokenizer, model):
    """Unit vectors: the mean of each text's states, without its padding."""
    inputs, tokens = TextInputs(model.inputs), tokenizer.encode_batch(texts)
    vectors = {}
    # Texts of similar length share a batch, so that little of it is padding.
    for batch in inputs.batches([len(each) for each in tokens], most_rows=lambda length: 32):
        feeds, mask = inputs.feeds([tokens[index] for index in batch], pad_id=0)
        vectors.update(zip(batch, pooled(model(**feeds), mask, Pool.MEAN), strict=True))
    return normalized(np.stack([vectors[index] for index in range(len(texts))]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("question")
    arguments = parser.parse_args()

    lines = list(plait.data.from_lines(arguments.file).filter(str.strip))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    with plait.load(f"hf://{REPOSITORY}") as model:
        vectors = embed([arguments.question, *lines], tokenizer, model)
    scores = vectors[1:] @ vectors[0]
    for place in np.argsort(-scores)[:3]:
        print(f"{scores[place]:.2f}  {lines[place]}")


if __name__ == "__main__":
    main()
