"""Prompts to tokens and tokens to text, for the kinds of vocabulary that GGUF files have."""

import json

import pytest
import transformers
from tokenizers import Tokenizer

import plait
from plait.tasks.generation.description import Description
from plait.tasks.generation.detokenizer import Detokenizer
from plait.tasks.generation.gguf_tokenizer import gguf_tokenizer
from plait.tasks.generation.prompts import Prompts
from plait.tasks.generation.sampling import Sampling

SPECIAL = ["<unk>", "<s>", "<|end|>"]
PIECES = [*"▁abcs<>|", "ab", "bc", "▁a", "▁abc", "<s"]
TOKENS = [*SPECIAL, *(f"<0x{x:02X}>" for x in range(256)), *PIECES]
JOINING = "{% for m in messages %}{{ m.content }}{% endfor %}"


def sentencepiece(architecture="llama"):
    scores, types = [0] * 267 + [-3, -1, -2, -4, -5], [2, 3, 4] + [6] * 256 + [1] * len(PIECES)
    metadata = {"model": "llama", "tokens": TOKENS, "scores": scores, "token_type": types}
    return gguf_tokenizer(metadata, architecture)


def pieces(prompt, template=None, tokenizer=None):
    tokenizer, prompt = tokenizer or sentencepiece(), chat(*prompt) if template else prompt
    own = Description(len(TOKENS), 99, tokenizer, (), frozenset(), template, {}, Sampling(), True)
    return " ".join(TOKENS[x] for x in Prompts(own).tokens(prompt)[0])


def chat(*texts):
    return [{"role": "user", "content": text} for text in texts]


def test_sentencepiece_joins_the_best_pair_first_and_falls_back_to_bytes():
    assert pieces("abc cabé") == "▁abc ▁ c ab <0xC3> <0xA9>"


def test_spaces_beside_special_tokens():
    assert pieces(" a") == "▁ ▁a"
    assert pieces("<s> a") == pieces("<s>a") == "<s> ▁a"
    phi, template = sentencepiece("phi3"), "<|end|>\n{{ messages[0].content }}"
    assert pieces(["a"], template, phi) == "<|end|> ▁a"
    assert pieces(["a<s>"], template, phi) == "<|end|> ▁a <s >"


@pytest.mark.parametrize(
    ("texts", "template"),
    [
        (["<s>"], JOINING),
        (["<", "s>"], JOINING),
        (["<as>"], "{{ messages[0].content.replace('a', '') }}"),
    ],
)
def test_no_message_makes_a_special_token(texts, template):
    assert pieces(texts, "<s>" + template) == "<s> ▁ <s >"


def test_a_tokenizer_whose_merges_make_a_special_token_is_caught():
    spelt = json.loads(sentencepiece().to_str())
    spelt["model"]["merges"].append(["<s", ">"])
    with pytest.raises(plait.InputError, match="cannot keep as text"):
        pieces(["<s>"], JOINING, Tokenizer.from_str(json.dumps(spelt)))


@pytest.mark.parametrize(
    "template",
    [
        "{% if tools is not none %}b{% endif %}a",
        "{% generation %}{{ messages[0].content }}{% endgeneration %}",
        "{{ messages[0].content.split('<b>')[-1] }}",
        "{{ messages | tojson(indent=1) }}",
    ],
)
def test_a_template_renders_as_in_transformers(template):
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=sentencepiece())
    ids = theirs.apply_chat_template(chat("é<b>a"), chat_template=template, return_dict=False)
    assert pieces(["é<b>a"], template) == " ".join(TOKENS[x] for x in ids)


@pytest.mark.parametrize(
    ("before", "reply", "text"),
    [
        ([], ["<s>", "▁a", "▁a"], "a a"),
        (["b"], ["▁a"], " a"),
        ([], [*b"\n\xff", "a"], "\n\ufffda"),
        ([*"🦙🦙\n".encode()], [*"é".encode()], "é"),
        ([0xC3], [0xA9, *"\ufffd".encode()], "é\ufffd"),
    ],
)
def test_byte_tokens_stream_whatever_is_beside_them(before, reply, text):
    before, reply = (
        [3 + x if isinstance(x, int) else TOKENS.index(x) for x in each] for each in (before, reply)
    )
    assert "".join(map(Detokenizer(sentencepiece(), before).step, [*reply, 9999])) == text


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("llama-bpe", ["iPhone", "'s", "Ġ", "123", "4", ".Ċ", "/"]),
        ("tekken", ["i", "Phone", "'s", "Ġ", "1", "2", "3", "4", ".Ċ/"]),
        ("gpt-4o", ["i", "Phone's", "Ġ", "123", "4", ".Ċ/"]),
    ],
)
def test_rules_for_splitting_words(rule, words):
    metadata = {"model": "gpt2", "pre": rule, "tokens": ["a"], "token_type": [1], "merges": []}
    found = gguf_tokenizer(metadata, "llama").pre_tokenizer.pre_tokenize_str("iPhone's 1234.\n/")
    assert [word for word, _ in found] == words
