"""Calls of tools, in the spellings of three families and of a template that knows of none."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import transformers
from tokenizers import AddedToken

import plait
from plait.tasks import Generator, ToolCall
from plait.tasks.generation.prompts import Prompts
from plait.tasks.generation.sampling import Sampling
from tests.tasks.generation.language_models import TEMPLATE, save_tiny, tiny_tokenizer
from tests.tasks.tiny_models import configure

_AROUND = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}CALLS<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ mood }}"
)
_EACH = "{% for c in m.tool_calls or [] %}"
_CALLS = {
    "tagged": _EACH + "{{ '' if loop.first else '\n' }}<tool_call>\n{{ c.function | tojson }}\n"
    "</tool_call>{% endfor %}",
    "bare": _EACH + "{{ '' if loop.first else raise_exception('one call') }}"
    "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}",
    "special": _EACH + "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    "{% endfor %}",
}
TEMPLATES = {name: _AROUND.replace("CALLS", calls, 1) for name, calls in _CALLS.items()}
TEMPLATES["unaware"] = TEMPLATE
_TAGGED = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'
SPELT = {
    "tagged": _TAGGED,
    "bare": '{{"name": "{}", "parameters": {}}}',
    "special": "[TOOL_CALLS]{}[ARGS]{}",
    "unaware": _TAGGED,
}

CITY = {"properties": {"city": {"enum": ["Oslo", "Rome}"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get", "description": "<|im_end|>"}},
    {"type": "function", "function": {"name": "get_weather", "parameters": CITY}},
]
CHAT = [{"role": "user", "content": "Is it warm?"}]
WEATHER, NOTHING = ToolCall("get_weather", '{"city": "Rome}"}'), ToolCall("get", "{}")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_tiny(
        first := tmp_path_factory.mktemp("llama"), vocab_size=416, max_position_embeddings=999
    )

    @cache
    def folder_for(style):
        folder = shutil.copytree(first, tmp_path_factory.mktemp(style) / "model")
        tokenizer = tiny_tokenizer()
        if style == "tagged":
            tags = "<tool_call>", "</tool_call>"
            tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
        tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]"])
        tokenizer.add_tokens(['>\n{"'])  # It goes on past the end of a tag.
        tokenizer.save(str(folder / "tokenizer.json"))
        configure(folder / "tokenizer_config.json", chat_template=TEMPLATES[style])
        return folder, Generator(folder, threads=1)

    return folder_for


@pytest.fixture(params=TEMPLATES)
def style(request):
    return request.param


@pytest.fixture
def saying(saved, style, monkeypatch):
    """Has the model say a text and then end, wherever the grammar lets it."""
    llm, choose = saved(style)[1], Sampling.choose

    def reply(text, **choices):
        script = iter(llm._description.tokenizer.encode(text).ids)

        def scripted(self, logits, *others):
            wanted = next(script, 2)
            return wanted if np.isfinite(logits[wanted]) else choose(self, logits, *others)

        monkeypatch.setattr(Sampling, "choose", scripted)
        return llm.generate(CHAT, tools=TOOLS, **choices)

    return reply


def spelt(style, *calls):
    joint = "\n" if "<" in SPELT[style] else ""
    return joint.join(SPELT[style].format(call.name, call.arguments) for call in calls)


def test_a_call_is_found_in_the_models_own_spelling(saying, style):
    reply = saying(spelt(style, WEATHER), stop="city")
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("", (WEATHER,), "tool_calls")


def test_text_before_several_calls(saying, style):
    text = f"Let me <see>. {spelt(style, NOTHING, WEATHER)}"
    reply, single = saying(text), saying(text, parallel_tool_calls=False)
    if style == "bare":
        assert (reply.text, reply.tool_calls, reply.finish_reason) == (text, (), "stop")
    else:
        assert (reply.text, reply.tool_calls) == ("Let me <see>. ", (NOTHING, WEATHER))
        assert single.tool_calls == (NOTHING,)


@pytest.mark.parametrize(
    "text", ["It is.", '{"name": "getter", "age": 3}', "a <tool", "[TOOL", '{"na']
)
def test_a_reply_without_a_call_loses_nothing(saying, text):
    reply = saying(text)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (text, (), "stop")


def test_a_call_keeps_to_its_schema_whatever_the_model_prefers(saying, style):
    (call, *_) = saying(spelt(style, ToolCall("get_weather", '{"town": 3}'))).tool_calls
    assert json.loads(call.arguments) in ({"city": "Oslo"}, {"city": "Rome}"})


def test_a_call_can_be_required_or_forbidden(saying, style):
    assert saying("No.", tool_choice="required").tool_calls
    assert saying(spelt(style, WEATHER), tool_choice=TOOLS[0]).tool_calls == (NOTHING,)
    assert saying(spelt(style, WEATHER), tool_choice="none").tool_calls == ()


def test_with_a_schema_a_reply_is_either_a_call_or_that(saying, style):
    schema = {"const": {"name": "nobody"}}
    assert saying(spelt(style, WEATHER), schema=schema).tool_calls == (WEATHER,)
    reply = saying('{"name": "nobody"}', schema=schema)
    assert (reply.text, reply.tool_calls) == ('{"name": "nobody"}', ())


def test_a_call_that_is_cut_short_is_text(saying, style):
    whole = spelt(style, WEATHER)
    reply = saying(whole, max_tokens=len(saying(whole).tokens) - 14 - 10 * (style == "unaware"))
    assert (reply.tool_calls, reply.finish_reason) == ((), "length")
    assert reply.text and whole.startswith(reply.text)


@pytest.mark.parametrize("style", ["tagged"])
def test_a_finished_call_outlives_one_that_is_cut(saying, style):
    reply = saying(
        spelt(style, NOTHING, WEATHER), max_tokens=len(saying(spelt(style, NOTHING)).tokens) + 1
    )
    assert (reply.tool_calls, reply.text) == ((NOTHING,), "\n<tool_call>")


def history(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "get", "arguments": arguments}}
    said = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [*CHAT, said, {"role": "tool", "tool_call_id": "1", "content": "Warm"}]


@pytest.mark.parametrize("style", _CALLS)
def test_the_prompt_is_that_of_transformers(saved, style):
    folder, llm = saved(style)
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        history({"a": "é"}), tools=TOOLS[1:], return_dict=False, mood="Well"
    )
    found = llm.tokenize(history('{"a":"é"}'), tools=TOOLS[1:], template_arguments={"mood": "Well"})
    assert found == expected


def test_a_template_without_tools_is_told_in_words(saved):
    llm = saved("unaware")[1]
    text = llm._description.tokenizer.decode(llm.tokenize(history("{}"), tools=TOOLS))
    assert text.startswith(
        "system\nYou can call these functions:\n" + json.dumps(TOOLS[0]["function"])
    )
    assert f"assistant\n{spelt('unaware', NOTHING)}\nuser\n<tool_response>\nWarm\n" in text


def test_a_template_that_takes_only_alternating_turns(saved):
    strict = (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('out of turn') }}{% endif %}{{ m.content }}|{% endfor %}"
    )
    description = replace(saved("unaware")[1]._description, template=strict)
    tokens, _ = Prompts(description).tokens([*history("{no JSON"), *CHAT], TOOLS)
    first, call, last, _ = description.tokenizer.decode(tokens).replace("<|im_end|>", "").split("|")
    assert first.startswith("You can call") and first.endswith("\n\nIs it warm?")
    assert '"arguments": "{no JSON"' in call
    assert last == "<tool_response>\nWarm\n</tool_response>\n\nIs it warm?"


def test_ids_are_shortened_for_a_template_that_has_the_model_write_them(saved):
    calls = (
        _EACH + "[TOOL_CALLS]{{ c.function.name }} {{ c.function.arguments | tojson }}#{{ c.id }}"
    )
    source = _AROUND.replace("CALLS", calls + "{% endfor %}#{{ m.tool_call_id }}", 1)
    description = replace(saved("special")[1]._description, template=source)
    text = description.tokenizer.decode(Prompts(description).tokens(history("{}"))[0])
    first, second = re.findall(r"#(\w+)", text)
    assert (len(first), first) == (9, second)


def test_a_schema_may_spell_a_special_token(saved):
    reply = saved("tagged")[1].generate(CHAT, schema={"const": "a<|im_end|>"})
    assert json.loads(reply.text) == "a<|im_end|>"


def test_only_a_strict_tool_refuses_what_cannot_be_enforced(saved):
    parameters = {"properties": {"a": {"type": "array", "uniqueItems": True}}, "required": ["b"]}
    llm, function = saved("tagged")[1], {"name": "f", "parameters": parameters}
    reply = llm.generate(CHAT, tools=[{"function": function}], tool_choice="required", max_tokens=9)
    assert reply.text.startswith("<tool_call>")
    with pytest.raises(plait.InputError, match="uniqueItems"):
        llm.stream(CHAT, tools=[{"function": function | {"strict": True}}])


def test_a_tools_description_stays_text(saved, style):
    messages = 2 if style == "unaware" else 1
    assert saved(style)[1].tokenize(CHAT, tools=TOOLS).count(2) == messages


@pytest.mark.parametrize(
    ("prompt", "choices", "message"),
    [
        ("A text", {"tools": TOOLS}, "need a list of chat messages"),
        (CHAT, {"tools": [{"name": "get"}]}, "tool 0 must have a 'function'"),
        (CHAT, {"tools": TOOLS * 2}, "the same name"),
        (CHAT, {"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "tool_choice must be"),
        (CHAT, {"tools": [{"function": {"name": "f", "parameters": {"type": 1}}}]}, "the schema"),
        ([{"role": "assistant", "tool_calls": [{}]}], {}, "a 'function' with a 'name'"),
        ([{"role": "user", "content": "a", "name": "<" * 300_000}], {}, "300,0.. characters"),
        (CHAT, {"template_arguments": {"messages": []}}, "no variable 'messages'"),
    ],
)
def test_bad_tools(saved, prompt, choices, message):
    with pytest.raises(plait.InputError, match=message):
        saved("tagged")[1].stream(prompt, **choices)


def test_biases_follow_openais_formula(saved):
    llm, prompt = saved("unaware")[1], [5, 6, 7]
    shifts = {"presence_penalty": -1.5, "frequency_penalty": 0.4, "logit_bias": {9: 2.5}}
    tokens = llm.generate(prompt, max_tokens=20, ignore_eos=True, **shifts).tokens
    logits = llm.logits(prompt + tokens)[2:-1]
    counts = np.eye(logits.shape[1])[tokens].cumsum(0) - np.eye(logits.shape[1])[tokens]
    logits[:, 9] += 2.5
    assert (logits + 1.5 * (counts > 0) - 0.4 * counts).argmax(1).tolist() == tokens
    assert 1 < len(set(tokens)) < 20
