"""Finds the lines of a file that are closest in meaning to a question.

python examples/semantic_search.py examples/sentences.txt "What will the weather be like?"
"""

import argparse

import numpy as np

import plait.data
from plait.tasks import Embedder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("question")
    arguments = parser.parse_args()

    lines = list(plait.data.from_lines(arguments.file).filter(str.strip))
    with Embedder("hf://sentence-transformers/all-MiniLM-L6-v2") as embedder:
        # This model's vectors have unit length, so their dot products are cosines.
        scores = embedder.encode(lines) @ embedder.encode(arguments.question)
    for place in np.argsort(-scores)[:3]:
        print(f"{scores[place]:.2f}  {lines[place]}")


if __name__ == "__main__":
    main()
