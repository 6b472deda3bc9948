"""Operators on strings, against ONNX Runtime, or by hand where that is no oracle."""

import random

import numpy as np
import onnx.parser
import pandas as pd
import pytest

import plait
from tests.models import assert_agree, model, run_onnxruntime

pytestmark = pytest.mark.usefixtures("each_text_compiled_once")


def strings(*items):
    return np.array(items, object)


WORDS = strings(["b", "", "é"], ["a b", "b", "猫"])
TEXTS = strings("The red fox, the  RED fox", "", "éa ab a b 猫x", " ", "aab")
TOKENIZE = "y = microsoft.Tokenizer(x, pad_value='#', mark={}, mincharnum={}, {})"


def built(text, x):
    sizes = ", ".join(f"n{axis}" for axis in range(x.ndim))
    return model(text, x=f"{x.dtype}[{sizes}]")


def run(source, x):
    """The second load comes from the cache. Nothing may be left to `onnx.reference`."""
    first, again = (plait.load(source, strict=True).run({"x": x}) for _ in range(2))
    assert_agree(again.values(), first.values())
    return list(first.values())


def check(text, x):
    source = built(text, x)
    assert_agree(run(source, x), run_onnxruntime(source, {"x": x}))


@pytest.mark.parametrize(
    "text",
    [
        "y = Reshape(x, [-1]); y1 = Unsqueeze(x, [1]); y2 = Shape(x); y3 = Tile(x, [2, 1])",
        "y = Transpose(Concat(x, array([['z', 'b', '']], object), axis=0))",
        "y, y1 = Split(x, [1, 2], axis=1); y2 = Slice(x, [-1], [-9], [1], [-1])",
        "y = Gather(Gather(x, 2, axis=1), 1); y1 = GatherND(x, [[0, 2]])",
        "y = Expand(x, [2, 1, 1])",
        "y = GatherElements(x, [[1, 0, 1]]); y1 = ml3.ArrayFeatureExtractor(x, [2, 0])",
        "y = Equal(x, array('b', object)); y1 = Where(y, array('c', object), x)",
        "y, y1, y2, y3 = Unique(x); y4 = Compress(x, [True, False, True], axis=1)",
        "y = ScatterND(x, [[0, 1]], array(['z'], object))",
        "y = OneHot([0, 2], 3, array(['no', 'yes'], object))",
        "y = ReverseSequence(x, [2, 3], batch_axis=0, time_axis=1)",
        "y = SequenceAt(SplitToSequence(x, [1, 2], axis=1), 1)",
        "y = StringConcat(x, Gather(x, [0], axis=1))",
        "y = StringConcat(array('a', object), array('b', object))",
        r"y = RegexFullMatch(x, pattern=r'\pL|[[:lower:]]\s\w')",
        r"y = RegexFullMatch(x, pattern=r'\w*')",
        "y, y1 = StringSplit(x); y2 = Equal(Transpose(y), array('b', object))",
    ],
)
def test_operators_on_a_matrix(text):
    check(text, WORDS)


def test_padding_is_the_empty_string_unless_it_is_given():
    text = "y = Pad(x, [1, 0]); y1 = Pad(x, [0, 1], array('-', object)); y2 = NonZero(y)"
    x = strings("a")
    assert [y.tolist() for y in run(built(text, x), x)] == [["", "a"], ["a", "-"], [[1]]]


@pytest.mark.parametrize(
    "graph",
    [
        """(string[n, m] x) => (string[m] y, string[m, n] z) {
            start = Constant<value_strings = ["", "", ""]>()
            y, z = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1],
                scan_output_axes = [1], body = b (string[m] s, string[m] row) =>
                (string[m] t, string[m] u) { t = StringConcat(s, row) u = Identity(t) }> }""",
        """(string[n, m] x) => (string[n, m] y, string[k, n, m] z) {
            three = Constant<value_int = 3>() go = Cast<to = 9>(three)
            y, z = Loop(three, go, x) <body = b (int64 i, bool c, string[n, m] s) =>
                (bool d, string[n, m] t, string[n, m] u) {
                one = Constant<value_int = 1>() d = Less(i, one) t = StringConcat(s, x)
                u = Identity(s) }> }""",
        """(string[n, m] x) => (string[a, b] y) { n = Size(x) c = Cast<to = 9>(n) t = Transpose(x)
            y = If(c) <then_branch = f () => (string[a, b] p) { p = Transpose(t) },
                else_branch = g () => (string[a, b] q) { q = Identity(t) }> }""",
    ],
)
def test_control_flow(graph):
    source = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {graph}')
    assert_agree(run(source, WORDS), run_onnxruntime(source, {"x": WORDS}))


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"y, y1 = StringSplit(x, {options})"
            for options in ("maxsplit=1", "delimiter=' '", "delimiter='a', maxsplit=0")
        ),
        TOKENIZE.format(0, 1, "tokenexp='[a-zA-Z0-9_]+'"),
        TOKENIZE.format(1, 2, r"tokenexp=r'a|aa|aab|\b\w\w+\b'"),
        TOKENIZE.format(0, 1, r"tokenexp=r'^.|a*'"),
        TOKENIZE.format(1, 1, "tokenexp='.'"),
        TOKENIZE.format(1, 1, "tokenexp='nowhere'"),
        TOKENIZE.format(0, 1, "separators=['']"),
        TOKENIZE.format(1, 2, r"separators=[' ', ',', 'e|ed']"),
        *(
            f"y = StringNormalizer(x, locale='C', {options})"
            for options in (
                "case_change_action='UPPER'",
                "case_change_action='LOWER', stopwords=['AAB', ' ']",
                "stopwords=['AAB', ''], is_case_sensitive=1",
                f"stopwords={TEXTS.tolist()}",
            )
        ),
    ],
)
def test_operators_on_texts(text):
    check(text, TEXTS)


@pytest.mark.parametrize("shortest", [1, 3])
@pytest.mark.parametrize(
    "option",
    [
        *(f"tokenexp={run!r}" for run in (r"\w+", r"[b-y\d']+", r"\b\w+\b", r"\b\w\w+\b")),
        r"separators=[' ', '[.]', r'\?', '[é]', '猫', '-']",
        r"separators=[r'\d', '[^ab]']",  # These only look like one character.
    ],
)
def test_patterns_that_are_matched_without_re2(option, shortest):
    chance = random.Random(0)
    texts = ["".join(chance.choices("aaabbzZ_1\u0663' .?-\né猫", k=size)) for size in range(60)]
    check(TOKENIZE.format(0, shortest, option), strings(*texts))


def test_a_pool_with_no_ngram_that_is_short_enough():
    lengths = "min_gram_length=1, max_gram_length=1, max_skip_count=0, ngram_counts=[0, 0]"
    text = f"y = TfIdfVectorizer(x, mode='TF', {lengths}, ngram_indexes=[0], pool_int64s=[1, 2])"
    x = np.int64([[1, 2]])
    assert run(built(text, x), x)[0].tolist() == [[0]]


def test_case_changes_one_character_at_a_time():
    x = strings(["İßÉΟΣ ǅᾳ"])
    text = "y = StringNormalizer(x, case_change_action='LOWER'); "
    text += "y1 = StringNormalizer(x, case_change_action='UPPER')"
    assert [y.item() for y in run(built(text, x), x)] == ["ißéοσ ǆᾳ", "İßÉΟΣ Ǆᾼ"]  # noqa: RUF001


def test_any_whitespace_splits():
    x = strings(" a\tb\nc ")
    assert run(built("y, y1 = StringSplit(x)", x), x)[0].tolist() == [["a", "b", "c"]]


def test_a_pattern_that_would_backtrack_takes_no_time():
    x = strings("a" * 5000)
    assert not run(built("y = RegexFullMatch(x, pattern='(a+)+b')", x), x)[0]


@pytest.mark.parametrize("seed", range(24))
def test_ngrams(seed):
    chance = random.Random(seed)
    grams = [
        list({tuple(chance.choices(range(4), k=length)) for _ in range(chance.choice([0, 3, 20]))})
        for length in (1, 2, 3)
    ]
    grams[2] = grams[2] or [(0, 1, 0)]
    pool, count = [n for each in grams for gram in each for n in gram], sum(map(len, grams))
    shortest = chance.randint(1, 3)
    options = {
        "mode": chance.choice(["TF", "IDF", "TFIDF"]),
        "min_gram_length": shortest,
        "max_gram_length": chance.randint(shortest, 3),
        "max_skip_count": chance.choice([0, 1, 50]),
        "ngram_counts": [0, len(grams[0]), len(grams[0]) + 2 * len(grams[1])],
        "ngram_indexes": chance.sample(range(count + 2), count),
        "weights": [chance.random() for _ in range(count)],
    }
    x = np.random.default_rng(seed).integers(0, 5, chance.choice([(30,), (3, 17), (2, 1)]))
    if seed % 2:
        x, options["pool_strings"] = x.astype(str).astype(object), list(map(str, pool))
    else:
        options["pool_int64s"] = pool
    check(f"y = TfIdfVectorizer(x, {', '.join(f'{k}={v!r}' for k, v in options.items())})", x)


@pytest.mark.parametrize(
    "x",
    [
        np.float32([1, 0.1, 1e-7, 1e20, np.nan, -np.inf, np.inf, 123456789, -0.0]),
        np.float16([0.1, 3]),
        np.float64([0.1, 1 / 3]),
        np.uint64([2**64 - 1]),
        np.int8([-3, 65]),
        np.array([True, False]),
    ],
)
def test_numbers_as_strings(x):
    check("y = Cast(x, to=STRING); y1 = CastLike(x, y)", x)


@pytest.mark.parametrize("x", [TEXTS, np.int32([[0, -1]]), np.float64([0.1])])
def test_hashes(x):
    check("y = microsoft.MurmurHash3(x); y1 = microsoft.MurmurHash3(x, positive=0, seed=42)", x)


def test_strings_as_numbers():
    x = strings("100.5", " 12 ", "-1", "300", "9007199254740993", "0")
    check("; ".join(f"y{to} = Cast(x, to={to})" for to in ("FLOAT", "INT64", "UINT8", "BOOL")), x)
    check(
        "y = Cast(x, to=DOUBLE); y1 = Cast(x, to=FLOAT16)", strings("+INF", "nan", "-iNf", "1E-5")
    )
    check("y = Cast(x, to=UINT64)", strings("18446744073709551615"))


@pytest.mark.parametrize(
    ("text", "to"),
    [("12 kg", "FLOAT"), ("", "FLOAT"), ("1_0", "INT64"), ("nan", "INT32"), ("1e30", "INT64")],
)
def test_a_string_that_is_no_such_number(text, to):
    with pytest.raises(plait.InputError, match=f"'{text}' is not a"):
        run(built(f"y = Cast(x, to={to})", TEXTS), strings(text))


def test_missing_values_are_spelt_out():
    x = strings("a", np.nan, None, pd.NA)
    check("y = Identity(x)", x)
    assert x[2] is None
    with pytest.raises(plait.InputError, match="expected strings, found bytes"):
        run(built("y = Identity(x)", x), strings("a", b"b"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("y = Add(x, x)", "input 0 cannot hold strings"),
        ("y = ConstantOfShape(Shape(x), value=array(['a'], object))", "cannot give strings"),
        ("y = Gather([1, 2], x)", "input 1 cannot hold strings"),
        ("y = Concat(x, [1], axis=0)", "expected strings, found int64"),
        ("y = ScatterND(x, [[0]], x, reduction='add')", "no reduction 'add'"),
        ("y = Resize(x, None, [2.0], mode='linear')", "cannot be interpolated"),
        ("y = RegexFullMatch(x, pattern='(?=a)')", "not a regular expression"),
        ("y = microsoft.Tokenizer(x, tokenexp='a')", "mark and mincharnum"),
        (TOKENIZE.format(0, 1, "separators=[1]"), "either the strings separators"),
    ],
)
def test_what_makes_no_sense_is_refused_at_load(text, complaint):
    with pytest.raises(plait.PlaitError, match=complaint):
        plait.load(built(text, TEXTS))
