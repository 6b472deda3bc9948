"""The operators of `ai.onnx.ml`, in the forms for which ONNX Runtime follows the specification.

Strings stay inside one step. `docs/operators.md` lists the forms that are left out.
"""

import re
from itertools import count

import numpy as np

from tests.differential.draft import SIZES

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
WORDS = ("", "a", "b", "ab", "A", "é", "a b", "nan", "猫", "0")


def node(d, op_type, *inputs, versions=(1, 2, 3, 4, 5), **attributes):
    """A graph has one version of the domain, which its first step chooses."""
    chosen = re.search(r"\bml(\d)\.", "".join(step.text for step in d.steps))
    version = int(chosen[1]) if chosen else d.pick(*versions)
    d.require(version in versions)
    given = (f"{name}={value!r}" for name, value in attributes.items() if value not in (None, []))
    return f"ml{version}.{op_type}({', '.join([*map(str, inputs), *given])})"


class Tensor(tuple):
    """An attribute that is a tensor: its items and their type."""

    def __repr__(self):
        return "array({!r}, {!r})".format(*self)


def floats(d, size, scale=1.0):
    return [float(np.float32(d.chance.gauss(0, scale))) for _ in range(size)]


def optional(d, value):
    return value if d.maybe() else None


def rows(d, *dtypes, ranks=(2,)):
    """A value with a fixed number of features."""
    x = d.value("fi", ranks, d.pick(*dtypes) if dtypes else None)
    d.require(isinstance(x.shape[-1], int))
    return x


def with_holes(d, x):
    """Some of x's elements become NaN."""
    return f"Where(Less(Abs({x}), array(0.3, '{x.dtype}')), array(nan, '{x.dtype}'), {x})"


def transform(d, columns, dtype="float32"):
    """ONNX Runtime ignores LOGISTIC on one column, and transforms doubles in float32."""
    if dtype == "float64":
        return "NONE"
    return d.pick(*(name for name in TRANSFORMS[:4] if columns > 1 or name != "LOGISTIC"))


def scale(d):
    x = rows(d, ranks=(1, 2))
    size = d.pick(1, x.shape[-1])
    d.add(node(d, "Scaler", x, offset=floats(d, size), scale=floats(d, size)))


def normalise(d):
    """Not of doubles, which ONNX Runtime rounds first."""
    x = d.value("fi", (1, 2), d.pick("float32", "float32", "int32", "int64"))
    d.add(node(d, "Normalizer", x, norm=d.pick("MAX", "L1", "L2")))


def binarise(d):
    x = d.value("f", (1, 2, 3), "float32")
    d.add(node(d, "Binarizer", x, threshold=d.pick(None, 1.0, -0.3)))


def impute(d):
    x = rows(d, "float32", "int64", ranks=(1, 2))
    size = d.pick(1, x.shape[-1])
    if x.kind == "i":
        values = {"imputed_value_int64s": d.chance.choices(range(-50, 50), k=size)}
        values["replaced_value_int64"] = d.pick(0, 3, -1)
    else:
        x, replaced = d.pick((with_holes(d, x), np.nan), (f"Round({x})", d.pick(0.0, 1.0)))
        values = {"imputed_value_floats": floats(d, size), "replaced_value_float": replaced}
    d.add(node(d, "Imputer", x, **values))


def extract(d):
    x = rows(d, ranks=(1, 2, 3))
    indices = d.codes("int64", d.pick([], [1], [3], [2, 2]), 0, x.shape[-1] - 1)
    d.add(node(d, "ArrayFeatureExtractor", x, indices))


def vectorise(d):
    x = rows(d)
    parts = [x, *(d.operand(x.dtype, [x.shape[0], d.pick(1, 2, 5)]) for _ in range(d.pick(0, 2)))]
    widths = [max(part.shape[1] + d.pick(0, 0, -1, 2), 1) for part in parts]
    d.add(node(d, "FeatureVectorizer", *parts, inputdimensions=widths))


def integers(d):
    x = d.value("fi", (1, 2, 3))
    return x if x.dtype == "int64" else f"Cast(Clip(Cast({x}, to=FLOAT) * 3.0, -99.0, 99.0), to=7)"


def keys(d):
    return d.chance.sample(range(-12, 22), d.pick(*SIZES[:17]))


def words(d):
    """Strings that come from integers, by any of the operators that can make them."""
    x, numbers, default = integers(d), keys(d), optional(d, d.pick(*WORDS))
    strings = d.chance.choices(WORDS, k=len(numbers))
    if d.maybe():
        table = {"cats_int64s": numbers, "cats_strings": strings}
        return node(d, "CategoryMapper", x, versions=(3,), default_string=default or "?", **table)
    table = {"keys_int64s": numbers, "values_strings": strings}
    return node(d, "LabelEncoder", x, versions=(3,), default_string=default, **table)


def encode_words(d):
    known, x = d.chance.sample(WORDS, d.pick(1, 3, 8)), words(d)
    numbers = d.chance.sample(range(99), len(known))
    op_type, attributes = d.pick(
        ("OneHotEncoder", {"cats_strings": known}),
        ("CategoryMapper", {"cats_strings": known, "cats_int64s": numbers, "default_int64": -7}),
        ("LabelEncoder", {"keys_strings": known, "values_floats": floats(d, len(known))}),
    )
    d.add(node(d, op_type, x, versions=(3,), **attributes))


def encode_classes(d):
    x = integers(d)
    for default in ({"default_string": "b"}, {"default_int64": -3}):
        classes = d.chance.choices(WORDS, k=d.pick(1, 4, 9))
        x = node(d, "LabelEncoder", x, versions=(1,), classes_strings=classes, **default)
    d.add(x)


def encode_numbers(d):
    x, known = integers(d), keys(d)
    values = floats(d, len(known))
    reals = [float(key) for key in known]
    versions = (2, 3, 4, 5)
    match d.pick("integers", "floats", "tensors"):
        case "integers":
            table = {"keys_int64s": known, "values_floats": values}
            table["default_float"] = optional(d, 2.5)
        case "floats":
            x = f"Cast({x}, to=FLOAT)"
            table = {"keys_floats": reals, "values_int64s": known[::-1]}
            table["default_int64"] = optional(d, 50)
        case _:
            x, versions = with_holes(d, d.value("f", (1, 2), "float64")), (4, 5)
            x, table = f"Round({x})", {"keys_tensor": Tensor(([*reals[1:], np.nan], "float64"))}
            table["values_tensor"] = Tensor((values, "float64"))
            table["default_tensor"] = Tensor(([0.5], "float64"))
    d.add(node(d, "LabelEncoder", x, versions=versions, **table))


def one_hot(d):
    x = d.value("fi", (1, 2), d.pick("float32", "float64", "int64"))
    if d.maybe(0.25):
        known = d.chance.sample(range(5), 5)
        d.add(node(d, "OneHotEncoder", f"Mod({integers(d)}, 5)", cats_int64s=known, zeros=0))
    else:
        x = with_holes(d, x) if x.kind == "f" and d.maybe() else x
        d.add(node(d, "OneHotEncoder", x, cats_int64s=keys(d)))


def linear(d, x, columns):
    features = x.shape[-1]
    return {
        "coefficients": floats(d, columns * features, features**-0.5),
        "intercepts": floats(d, columns),
    }


def labels(d, classes):
    return d.chance.sample(range(-5, 40), classes)


def regress_linearly(d):
    x, targets = rows(d, "float32", ranks=(1, 2, 2)), d.pick(1, 1, 2, 5, 17)
    options = linear(d, x, targets) | {"post_transform": transform(d, targets)}
    options["intercepts"] = optional(d, options["intercepts"])
    d.add(node(d, "LinearRegressor", x, targets=targets, **options))


def classify_linearly(d):
    x, columns = rows(d, ranks=(1, 2, 2)), d.pick(1, 2, 3, 9)
    options = linear(d, x, columns) | {"classlabels_ints": labels(d, max(columns, 2))}
    options |= {"post_transform": transform(d, 2), "multi_class": d.pick(0, 1)}
    d.add(node(d, "LinearClassifier", x, **options), results=2)


def probit(d):
    """Away from 1/2, where ONNX Runtime's arithmetic cancels."""
    x = d.value("f", (2,), "float32")
    d.require(x.shape[1] in range(1, 10))
    size = x.shape[1]
    signs = np.diag(d.chance.choices([0.35, -0.35], k=size))
    options = {"coefficients": signs.ravel().tolist(), "post_transform": "PROBIT"}
    options["intercepts"] = (0.5 + signs.diagonal() * 0.4).tolist()
    d.add(node(d, "LinearRegressor", f"Sigmoid({x})", targets=size, **options))


def kernel(d, x, vectors):
    features = x.shape[-1]
    gamma = d.pick(0.3, 1.0) / features / (30 if x.kind == "i" else 1)
    return {
        "kernel_type": d.pick("LINEAR", "POLY", "RBF", "RBF", "SIGMOID"),
        "kernel_params": [gamma, d.pick(0.0, 0.5), d.pick(1.0, 2.0, 3.0, 4.0)],
        "support_vectors": floats(d, vectors * features),
    }


def regress_by_svm(d):
    x, vectors = rows(d, "float32", ranks=(1, 2, 2)), d.pick(0, 1, 3, 17, 40)
    options = kernel(d, x, vectors) | {"n_supports": vectors, "one_class": d.pick(0, 0, 1)}
    options |= {"coefficients": floats(d, vectors or x.shape[-1]), "rho": floats(d, 1)}
    d.add(node(d, "SVMRegressor", x, **options))


def classify_by_svm(d):
    x, classes = rows(d, ranks=(1, 2, 2)), d.pick(2, 2, 3, 4, 6)
    counts, pairs = d.chance.choices([1, 2, 3, 9], k=classes), classes * (classes - 1) // 2
    if classes > 2 and d.maybe(0.15):
        options = {"kernel_params": [0.0] * 3, "rho": floats(d, 1)}
        options["coefficients"] = floats(d, classes * x.shape[-1])
    else:
        options = kernel(d, x, sum(counts)) | {"vectors_per_class": counts, "rho": floats(d, pairs)}
        options["coefficients"] = floats(d, (classes - 1) * sum(counts))
        if d.maybe():
            options |= {"prob_a": floats(d, pairs), "prob_b": floats(d, pairs, 0.3)}
    options |= {"classlabels_ints": labels(d, classes), "post_transform": transform(d, 2)}
    if "prob_a" in options:
        options["post_transform"] = "NONE"
    d.add(node(d, "SVMClassifier", x, **options), results=2)


def tree_input(d, *dtypes):
    """Also the modes to use. With NaN there is no BRANCH_NEQ, which ONNX Runtime takes as true."""
    x = rows(d, *dtypes)
    has_holes = x.kind == "f" and d.maybe()
    text = with_holes(d, x) if has_holes else str(x)
    text = f"Round({text})" if x.kind == "f" and d.maybe() else text
    modes = MODES[: 5 if x.kind == "f" and (has_holes or x not in d.inputs) else 6]
    return x, text, [d.pick(*modes)] if d.maybe() else modes


def weight(d, low=-64):
    """Sums of these are exact in any order, so that ties stay ties."""
    return d.chance.randint(low, 64) / 64


def old_trees(d, x, modes, role, ballot, low=-64):
    """`ballot` gives the targets that a leaf votes for."""
    nodes, votes = [], []

    def grow(tree, ids, depth):
        nodes.append(entry := [tree, own := next(ids), 0, "LEAF", 0.0, 0, 0, 0])
        if depth and d.maybe(0.85):
            threshold = d.pick(0.0, 1.0, -1.0, *floats(d, 2))
            entry[2:6] = d.chance.randrange(x.shape[1]), d.pick(*modes), threshold, d.pick(0, 1)
            entry[6:] = grow(tree, ids, depth - 1), grow(tree, ids, depth - 1)
        else:
            votes.extend((tree, own, target, weight(d, low)) for target in ballot())
        return own

    for tree in range(d.pick(1, 2, 5)):
        grow(tree, count(), d.pick(1, 2, 4))
    names = ["treeids", "nodeids", "featureids", "modes", "values", "missing_value_tracks_true"]
    names = [f"nodes_{name}" for name in (*names, *d.chance.sample(["true", "false"], 2))]
    names[-2:] = (f"{name}nodeids" for name in names[-2:])
    names += [f"{role}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = (*zip(*nodes, strict=True), *zip(*votes, strict=True))
    tables = dict(zip(names, map(list, columns), strict=True))
    if d.maybe(0.3):
        del tables["nodes_missing_value_tracks_true"]
    return tables


def some_of(d, targets):
    size = d.pick(1, targets, d.chance.randint(1, targets))
    return lambda: d.chance.sample(range(targets), size)


def regress_by_trees(d):
    (x, text, modes), targets = tree_input(d, "float32", "float64"), d.pick(1, 1, 2, 5)
    options = old_trees(d, x, modes, "target", some_of(d, targets))
    options |= {"n_targets": targets, "post_transform": transform(d, targets, x.dtype)}
    options["aggregate_function"] = d.pick(None, "SUM", "AVERAGE", "MIN", "MAX")
    # ONNX Runtime adds no base value to a target that lacks a vote.
    is_full = len(options["target_ids"]) == targets * options["nodes_modes"].count("LEAF")
    options["base_values"] = optional(d, floats(d, targets)) if is_full else None
    versions = (1, 2, 3, 4)
    if x.dtype == "float64" and d.maybe():
        versions = (3, 4)
        for name in filter(options.get, ("nodes_values", "target_weights", "base_values")):
            options[f"{name}_as_tensor"] = Tensor((options.pop(name), "float64"))
    d.add(node(d, "TreeEnsembleRegressor", text, versions=versions, **options))


def classify_by_trees(d):
    (x, text, modes), classes = tree_input(d), d.pick(2, 2, 3, 4, 7)
    ballot = some_of(d, classes) if classes > 2 else lambda: [0]
    options = old_trees(d, x, modes, "class", ballot, low=d.pick(0, -64))
    options |= {
        "classlabels_int64s": labels(d, classes),
        "post_transform": transform(d, classes, x.dtype),
    }
    options["base_values"] = optional(d, [weight(d) for _ in range(classes if classes > 2 else 1)])
    # Here ONNX Runtime's label contradicts its own probabilities.
    is_margin = classes == 2 and options["post_transform"] == "LOGISTIC"
    d.require(not is_margin or min(options["class_weights"]) < 0)
    d.add(node(d, "TreeEnsembleClassifier", text, versions=(1, 2, 3, 4), **options), results=2)


def tree_ensemble(d):
    (x, text, modes), targets = tree_input(d, "float32", "float64"), d.pick(1, 2, 5)
    modes = [*map(MODES.index, modes), *[6] * d.pick(0, 2)]
    text = f"Round({text})" if 6 in modes else text  # ONNX Runtime would truncate it for some sets.
    splits, leaves, members = [], [], []

    def grow(depth, is_root=False):
        """Whether it is a leaf, and its position."""
        if not is_root and not (depth and d.maybe(0.85)):
            leaves.append((d.chance.randrange(targets), weight(d)))
            return 1, len(leaves) - 1
        position, threshold = len(splits), d.pick(0.0, 1.0, *floats(d, 1))
        splits.append([d.chance.randrange(x.shape[1]), mode := d.pick(*modes), threshold])
        if mode == 6:
            members.extend(
                [*d.chance.sample([0.0, 1.0, 2.0, 3.0, 5.0, 40.0, 99.0], d.pick(1, 2, 5)), np.nan]
            )
        splits[position] += [d.pick(0, 1), *grow(depth - 1), *grow(depth - 1)]
        return 0, position

    roots = [grow(d.pick(1, 2, 4), is_root=True)[1] for _ in range(d.pick(1, 2, 5))]
    names = "featureids modes splits missing_value_tracks_true trueleafs truenodeids falseleafs"
    names = [f"nodes_{name}" for name in (*names.split(), "falsenodeids")]
    columns = map(list, (*zip(*splits, strict=True), *zip(*leaves, strict=True)))
    options = dict(zip([*names, "leaf_targetids", "leaf_weights"], columns, strict=True))
    options |= {name: Tensor((options[name], x.dtype)) for name in ("nodes_splits", "leaf_weights")}
    options |= {"nodes_modes": Tensor((options["nodes_modes"], "uint8")), "tree_roots": roots}
    options["membership_values"] = Tensor((members, x.dtype)) if members else None
    options |= {"n_targets": targets, "aggregate_function": d.pick(None, 0, 1, 2, 3)}
    # ONNX Runtime swaps the numbers of SOFTMAX and LOGISTIC.
    options["post_transform"] = d.pick(0, 3) if x.dtype == "float32" else 0
    d.add(node(d, "TreeEnsemble", text, versions=(5,), **options))


MOVES = (
    *(scale, normalise, binarise, impute, extract, vectorise, one_hot, probit),
    *(encode_words, encode_classes, encode_numbers, regress_linearly, classify_linearly),
    *(regress_by_svm, *[classify_by_svm, regress_by_trees, classify_by_trees, tree_ensemble] * 2),
)
