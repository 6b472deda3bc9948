"""Finds the lines of a file that are closest in meaning to a question.

python examples/semantic_search.py examples/sentences.txt "What will the weather be like?"
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import plait
import plait.data

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def embed(texts, tokenizer, model):
    """Unit vectors: the mean of each text's states, without its padding."""

    def tokenise(text):
        ids = np.array(tokenizer.encode(text).ids)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}

    def pool(batch):
        sums = (model(**batch) * batch["attention_mask"][..., None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return np.concatenate(
        list(plait.data.from_items(texts).map(tokenise).padded_batch(32).map(pool))
    )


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
