"""Reads `modules.json`: how sentence-transformers makes an embedding of token vectors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from plait.frontends.architectures.config import class_name
from plait.ir import Array
from plait.loading.model_files import (
    ModelFiles,
    Place,
    Subfolder,
    check_choices,
    find_config,
    interpreting,
    read_json,
)
from plait.support.errors import ModelError, UnsupportedError
from plait.support.files import leaves_folder
from plait.tasks.postprocessing.head_layers import (
    ACTIVATIONS,
    Dense,
    Layer,
    LayerNorm,
    Normalize,
    Truncate,
)
from plait.tasks.postprocessing.pooling import Pool

# Before `pooling_mode`, each mode had a switch. Several give their vectors in this order.
_SWITCHES = {
    "pooling_mode_cls_token": Pool.CLS,
    "pooling_mode_max_tokens": Pool.MAX,
    "pooling_mode_mean_tokens": Pool.MEAN,
    "pooling_mode_mean_sqrt_len_tokens": Pool.MEAN_SQRT_LENGTH,
    "pooling_mode_weightedmean_tokens": Pool.WEIGHTED_MEAN,
    "pooling_mode_lasttoken": Pool.LAST_TOKEN,
}
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
_EMBEDDING = "sentence_embedding"


@dataclass(frozen=True)
class EmbeddingHead:
    """The vectors of the `modes` are concatenated, and go through the `layers`."""

    modes: tuple[Pool, ...]
    layers: tuple[Layer, ...] = ()
    includes_prompt: bool = True
    is_stated: bool = True  # Otherwise it is the default for a model that says nothing.


@dataclass(frozen=True)
class _Module:
    type: str
    folder: Subfolder

    @property
    def kind(self) -> str | None:
        """The library's classes have moved between its packages. Another's may do anything."""
        parts = self.type.split(".")
        return parts[-1] if parts[0] == "sentence_transformers" else None

    def config(self, required: bool = True) -> dict[str, Any]:
        if required and not self.folder.side_file("config.json"):
            raise self._lacking("config.json")
        # A module with no folder of its own would find the transformer's file.
        return find_config([self.folder], "config.json") if self.folder.name else {}

    def weights(self) -> dict[str, Array]:
        import ml_dtypes  # noqa: F401  safetensors asks NumPy for its bfloat16 by name.
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        if not (path := self.folder.side_file("model.safetensors")):
            raise self._lacking(
                "model.safetensors",
                " (reading a pytorch_model.bin can run code: save the model again with "
                "sentence-transformers)",
            )
        try:
            return {name: tensor.astype("f4") for name, tensor in load_file(path).items()}
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read the weights {str(path)!r}: {error}") from None

    def refusal(self, what: str = "") -> UnsupportedError:
        return UnsupportedError(
            f"modules.json lists {self.type!r}{what}, which Plait does not implement: "
            "pass `pool=none` for the model's own outputs"
        )

    def _lacking(self, name: str, advice: str = "") -> ModelError:
        file = str(PurePosixPath(self.folder.name, name))
        return ModelError(f"modules.json lists {self.type!r}, but there is no {file!r}{advice}")


def transformer_places(files: ModelFiles) -> list[Place]:
    """Where the tokenizer and the transformer's configuration may be."""
    first = _listed(files)[:1]
    return [*(module.folder for module in first if module.folder.name), files]


def lists_pooling(files: ModelFiles) -> bool:
    return len(_listed(files)) > 1


def usual_head(config: Mapping[str, Any], pool: Pool | None) -> EmbeddingHead:
    """What sentence-transformers does without a `modules.json`."""
    is_causal = (class_name(config) or "").endswith("ForCausalLM") and config.get("is_causal", True)
    usual = Pool.LAST_TOKEN if is_causal else Pool.MEAN
    return EmbeddingHead((pool or usual,), is_stated=bool(pool))


def load_head(files: ModelFiles, pool: Pool | None) -> EmbeddingHead | None:
    """What follows the transformer, if the model says. `pool` replaces the pooling step."""
    if pool is Pool.NONE:
        return None
    modules = _listed(files)
    for position, module in enumerate(modules):
        expected = (("Transformer",), ("Pooling",), _AFTER_POOLING)[min(position, 2)]
        if module.kind not in expected:
            is_known = module.kind in ("Transformer", "Pooling", *_AFTER_POOLING)
            raise module.refusal(f" as module {position}" if is_known else "")
    if len(modules) < 2:
        return None

    with interpreting(f"the module {modules[1].folder.name!r}"):
        config = modules[1].config(required=pool is None)
        check_choices(config, [*_SWITCHES, "include_prompt"], True, False)
        modes = (pool,) if pool else _modes(config)
    layers = [_layer(each, each is modules[-1]) for each in modules[2:] if each.kind != "Dropout"]
    if size := find_config([files], "config_sentence_transformers.json").get("truncate_dim"):
        with interpreting("config_sentence_transformers.json"):
            layers.append(Truncate(int(size)))
    return EmbeddingHead(modes, tuple(layers), bool(config.get("include_prompt", True)))


def _listed(files: ModelFiles) -> list[_Module]:
    if not (path := files.side_file("modules.json")):
        return []
    with interpreting(repr(str(path))):
        modules = []
        for entry in read_json(path):
            folder = PurePosixPath(entry["path"])
            if leaves_folder(entry["path"]):
                raise ValueError(f"the path {entry['path']!r} leads out of the model's folder")
            modules.append(_Module(str(entry["type"]), Subfolder(files, "/".join(folder.parts))))
        return modules


def _modes(config: Mapping[str, Any]) -> tuple[Pool, ...]:
    if not (named := config.get("pooling_mode")):
        known = {*_SWITCHES, "pooling_mode"}
        if others := [k for k in config.keys() - known if k.startswith("pooling_") and config[k]]:
            raise ValueError(f"{others[0]!r} is no pooling mode")
        return tuple(mode for key, mode in _SWITCHES.items() if config.get(key)) or (Pool.MEAN,)
    names = [named] if isinstance(named, str) else named
    if others := [name for name in names if name not in _SWITCHES.values()]:
        raise ValueError(f"{others[0]!r} is no pooling mode")
    return tuple(map(Pool, names))


def _layer(module: _Module, is_last: bool) -> Layer:
    with interpreting(f"the module {module.folder.name!r}"):
        config = module.config(required=module.kind == "Dense")
        check_choices(config, ["bias", "use_residual"], True, False)
        # A cross-encoder's last module gives its result another name.
        results = (_EMBEDDING, "scores") if is_last else (_EMBEDDING,)
        for key, names in ("module_input_name", [_EMBEDDING]), ("module_output_name", results):
            if config.get(key) not in (None, *names):
                raise module.refusal(f" with {key} = {config[key]!r}")
        if module.kind == "Normalize":
            return Normalize()
        weights = module.weights()
        if module.kind == "Dense":
            return _dense(module, config, weights)
        size = weights["norm.weight"].size
        return LayerNorm(*(_shaped(weights, f"norm.{name}", size) for name in ("weight", "bias")))


def _dense(module: _Module, config: Mapping[str, Any], weights: Mapping[str, Array]) -> Dense:
    activation = config.get("activation_function", "torch.nn.Tanh")
    name = activation.rpartition(".")[2]
    if not activation.startswith("torch.nn.") or name not in ACTIVATIONS:
        raise module.refusal(f" with the activation {activation!r}")
    outputs, inputs = config["out_features"], config["in_features"]
    has_residual = bool(config.get("use_residual"))
    is_projected = has_residual and outputs != inputs
    return Dense(
        _shaped(weights, "linear.weight", outputs, inputs),
        _shaped(weights, "linear.bias", outputs) if config.get("bias", True) else None,
        name,
        has_residual,
        _shaped(weights, "residual.weight", outputs, inputs) if is_projected else None,
    )


def _shaped(weights: Mapping[str, Array], name: str, *shape: int) -> Array:
    if weights[name].shape != shape:
        raise ValueError(f"{name} has the shape {list(weights[name].shape)}, not {list(shape)}")
    return weights[name]
