"""Plait and llama.cpp behind one interface, each importing only itself.

As a script, `generators.py ENGINE FILE THREADS` is a whole process up to its first token. It prints
its peak of memory.
"""

import sys
import time
from collections.abc import Iterator

import numpy as np

CONTEXT = 2304


class Plait:
    def __init__(self, path: str, threads: int) -> None:
        from plait.tasks import Generator

        self.llm = Generator(path, threads=threads, strict=True)
        self.tokenize, self.logits = self.llm.tokenize, self.llm.logits

    def tokens(self, prompt: list[int], count: int) -> Iterator[object]:
        return self.llm.stream(prompt, max_tokens=count, temperature=0, ignore_eos=True)


class LlamaCpp:
    def __init__(self, path: str, threads: int, context: int = CONTEXT, **options: bool) -> None:
        from llama_cpp import Llama

        counts = {"n_threads": threads, "n_threads_batch": threads, "n_ctx": context}
        self.llm = Llama(path, verbose=False, **counts, **options)

    def tokenize(self, text: str) -> list[int]:
        return self.llm.tokenize(text.encode())

    def logits(self, prompt: list[int]) -> np.ndarray:
        """It needs `logits_all`."""
        self.llm.reset()
        self.llm.eval(prompt)
        return self.llm.scores[: len(prompt)]

    def tokens(self, prompt: list[int], count: int) -> Iterator[object]:
        """Greedy, without the binding's own sampler. As in Plait, a common prefix is reused."""
        llm = self.llm
        llm.n_tokens = llm.longest_token_prefix(llm._input_ids.tolist(), prompt[:-1])
        pending = prompt[llm.n_tokens :]
        for _ in range(count):
            llm.eval(pending)
            logits = np.ctypeslib.as_array(llm._ctx.get_logits_ith(-1), (llm.n_vocab(),))
            pending = [int(logits.argmax())]
            yield pending


ENGINES = {"plait": Plait, "llama.cpp": LlamaCpp}


def seconds(engine: Plait | LlamaCpp, prompt: list[int], count: int) -> tuple[float, float]:
    """To the first token, and for each of `count` more."""
    start, tokens = time.perf_counter(), engine.tokens(prompt, count + 1)
    next(tokens)
    first = time.perf_counter()
    list(tokens)
    return first - start, (time.perf_counter() - first) / max(count, 1)


if __name__ == "__main__":
    name, path, threads = sys.argv[1:]
    engine = ENGINES[name](path, int(threads))
    seconds(engine, engine.tokenize("How soon does the first token come?"), 0)
    with open("/proc/self/status") as status:
        print(1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM")))
