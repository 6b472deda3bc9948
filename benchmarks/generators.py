"""Plait and its peers behind one interface, each importing only itself.

As a script, `generators.py ENGINE FILE THREADS` is a whole process up to its first token. It prints
its peak of memory.
"""

import importlib
import json
import sys
import time
from collections.abc import Iterator
from itertools import islice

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


class Genai:
    def __init__(self, folder: str, threads: int) -> None:
        import onnxruntime_genai as genai

        config, options = genai.Config(folder), {"intra_op_num_threads": threads}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self.parameters = genai.GeneratorParams(model := genai.Model(config))
        self.parameters.set_search_options(max_length=CONTEXT, min_length=CONTEXT)
        self.model, self.generator = model, genai.Generator(model, self.parameters)

    def tokens(self, prompt: list[int], count: int) -> Iterator[object]:
        if len(self.generator.get_sequence(0)):
            self.generator.rewind_to(0)
        self.generator.append_tokens(prompt)
        for _ in range(count):
            yield self.generator.generate_next_token()


class Session:
    """The loop that users of ONNX Runtime write, where each step's presents are the next's past."""

    def __init__(self, folder: str, threads: int, module: str) -> None:
        ort = importlib.import_module(module)
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = ort.InferenceSession(f"{folder}/model.onnx", options)
        with open(f"{folder}/genai_config.json") as file:
            decoder = json.load(file)["model"]["decoder"]
        empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
        self.pasts = {x.name: empty for x in self.session.get_inputs() if "past" in x.name}
        self.outputs = ["logits", *(x.replace("past_key_values", "present") for x in self.pasts)]

    def steps(self, prompt: list[int]) -> Iterator[np.ndarray]:
        feeds, pending, total = dict(self.pasts), prompt, 0
        while True:
            total += len(pending)
            feeds["input_ids"] = np.array([pending])
            feeds["attention_mask"] = np.ones((1, total), np.int64)
            logits, *presents = self.session.run(self.outputs, feeds)
            feeds.update(zip(self.pasts, presents, strict=True))
            pending = [int(logits[0, -1].argmax())]
            yield logits[0]

    def logits(self, prompt: list[int]) -> np.ndarray:
        return next(self.steps(prompt))

    def tokens(self, prompt: list[int], count: int) -> Iterator[object]:
        return islice(self.steps(prompt), count)


ENGINES = {"plait": Plait, "llama.cpp": LlamaCpp, "genai": Genai, "session": Session}


def seconds(
    engine: Plait | LlamaCpp | Genai | Session, prompt: list[int], count: int
) -> tuple[float, float]:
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
