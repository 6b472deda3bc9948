"""Each library as its users call it: `python -m tests.libraries.uses ENGINE USE FOLDER`.

A use gives its results by name. Libraries are imported inside it, after the engine is chosen.
"""

import sys
import warnings
from pathlib import Path

import numpy as np

from benchmarks import optimum_models
from benchmarks.optimum_models import PASSAGE, exported

TEXTS = ["A wonderful film.", PASSAGE, "The plot was dull, and the acting worse.", "No"]


def optimum_classifier(folder):
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from transformers import AutoTokenizer, pipeline

    model = ORTModelForSequenceClassification.from_pretrained(exported("classifier"))
    tokenizer = AutoTokenizer.from_pretrained(exported("classifier"))
    answers = pipeline("text-classification", model, tokenizer=tokenizer)(TEXTS)
    model.use_io_binding = True
    return {
        "labels": [each["label"] for each in answers],
        "scores": [each["score"] for each in answers],
        "bound logits": model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits,
    }


def optimum_distilgpt2(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    model = ORTModelForCausalLM.from_pretrained(exported("distilgpt2"))
    assert model.can_use_cache
    tokenizer = AutoTokenizer.from_pretrained(exported("distilgpt2"), padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer(["The capital of France is", "Once"], padding=True, return_tensors="pt")

    def generate(**options):
        return model.generate(**prompts, max_new_tokens=12, do_sample=False, **options)

    results = _generated(generate, tokenizer)
    model.use_io_binding = True
    return results | {"bound tokens": generate()}


def optimum_t5(folder):
    return _generated(*optimum_models.translation())


def optimum_whisper(folder):
    return _generated(*optimum_models.transcription())


def _generated(generate, tokenizer):
    reply = generate(return_dict_in_generate=True, output_logits=True)
    return {
        "tokens": reply.sequences,
        "logits": np.stack(reply.logits),
        "texts": tokenizer.batch_decode(reply.sequences, skip_special_tokens=True),
    }


def sentence_transformers(folder):
    """It exports the model itself, which takes a session too."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2", backend="onnx", model_kwargs={"export": True}
    )
    return {"embeddings": model.encode(TEXTS, batch_size=3)}


def fastembed(folder):
    return {"embeddings": list(_fastembed().embed(TEXTS, batch_size=3))}


def fastembed_in_children(folder):
    """Only the workers load the model."""
    return {"embeddings": list(_fastembed(lazy_load=True).embed(TEXTS, batch_size=2, parallel=2))}


def _fastembed(**options):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import snapshot_download

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    files = snapshot_download(name, allow_patterns=["*.json", "onnx/model.onnx"])
    return TextEmbedding(name, specific_model_path=files, **options)


def piper(folder):
    return {"audio": optimum_models.spoken("Good morning to you all. Please close the door.")[0]}


def insightface(folder):
    import pickle

    from insightface.app import FaceAnalysis
    from insightface.app.common import Face
    from insightface.data import get_image

    results = {}
    # By default it writes the size of the image into the detector, and loads that from bytes.
    for is_static in (True, False):
        app = FaceAnalysis(folder, static_shape_sessions=is_static)
        app.prepare(-1, det_size=(320, 256))
        app.models["recognition"] = pickle.loads(pickle.dumps(app.models["recognition"]))
        faces = app.get(image := get_image("t1"), max_num=3)
        for face in faces:
            # A point that moves by a rounding error changes pixels of the crop by whole levels.
            face["embedding"] = app.models["recognition"].get(image, Face(kps=face.kps.round()))
        for key in ("bbox", "kps", "det_score", "gender", "age", "embedding"):
            results[f"{key}, {'static' if is_static else 'dynamic'}"] = [x[key] for x in faces]
    return results


if __name__ == "__main__":
    engine, use, folder = sys.argv[1:]
    if engine == "plait":
        import plait.ort

        plait.ort.install()
        warnings.filterwarnings("error", r"(?s).*(reference backend|ONNX Runtime|failed to)")
    results = globals()[use](Path(folder))
    np.savez(Path(folder, f"{engine}.npz"), **results)
