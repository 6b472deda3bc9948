"""The `openai` package gets from a server what the library gives in process."""

import json

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient

TEXTS = ["the cat and the hat", "in", "One more, to be sure. 京"]
CHAT = [{"role": "user", "content": "Say something."}]
SAMPLED = {"max_tokens": 12, "temperature": 1, "seed": 5}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def embeddings(serve):
    return client_of(serve("embed")).embeddings


@pytest.fixture
def client(serve):
    return client_of(serve("chat"))


def test_models_are_listed_and_no_other_is_found(serve):
    client = client_of(serve("embed", "linear"))
    assert [each.id for each in client.models.list()] == ["embed", "linear"]
    assert client.models.retrieve("linear").id == "linear"
    with pytest.raises(openai.NotFoundError, match=r"no model .*hf://a/b.*has \['embed', 'linear"):
        client.embeddings.create(model="hf://a/b", input="a")
    with pytest.raises(openai.BadRequestError, match="--task linear=embed"):
        client.embeddings.create(model="linear", input="a")


@pytest.mark.parametrize("form", [openai.omit, "float"], ids=["base64", "float"])
@pytest.mark.parametrize("texts", [TEXTS[0], TEXTS, TEXTS * 300], ids=["one", "few", "many"])
def test_embeddings(embeddings, loaded, form, texts):
    reply = embeddings.create(model="embed", input=texts, encoding_format=form)
    expected = np.atleast_2d(loaded("embed").encode(texts))
    assert [each.index for each in reply.data] == list(range(len(expected)))
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=2e-6)


def test_usage_counts_tokens_and_a_header_counts_cut_texts(embeddings, loaded):
    assert embeddings.create(model="embed", input="in the").usage.prompt_tokens == 4
    raw = embeddings.with_raw_response.create(model="embed", input=["in " * 99, "the"])
    assert raw.headers["plait-truncated-texts"] == "1"
    assert raw.parse().usage.total_tokens == 48 + 3
    with pytest.raises(openai.APIStatusError, match="item 0 has more than the model's 48 tokens"):
        embeddings.create(model="embed", input="in " * 99, extra_body={"truncate": False})


def test_dimensions(embeddings, loaded):
    (found,) = embeddings.create(model="embed", input="in", dimensions=5).data
    np.testing.assert_allclose(found.embedding, loaded("embed").encode("in")[:5], atol=2e-6)
    with pytest.raises(openai.BadRequestError, match="dimensions is 33, but the model has 32"):
        embeddings.create(model="embed", input="in", dimensions=33)


@pytest.mark.parametrize("tokens", [[5, 6], [[5, 6], [7]]])
def test_token_ids_are_not_embedded(embeddings, tokens):
    with pytest.raises(openai.BadRequestError, match="token ids may be another model's"):
        embeddings.create(model="embed", input=tokens)


@pytest.mark.parametrize(
    "choices",
    [
        {"max_tokens": 9},
        SAMPLED | {"top_p": 0.7},
        SAMPLED | {"stop": ["e", "an"], "max_tokens": 99},
        {"max_tokens": 9, "presence_penalty": 2, "frequency_penalty": 1, "logit_bias": {70: 3}},
    ],
)
def test_chat_whole_and_streamed(client, loaded, choices):
    expected, prompt = loaded("chat").generate(CHAT, **choices), loaded("chat").tokenize(CHAT)
    whole = client.chat.completions.create(model="chat", messages=CHAT, **choices)
    with client.chat.completions.stream(
        model="chat", messages=CHAT, stream_options={"include_usage": True}, **choices
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for reply in whole, streamed:
        (choice,) = reply.choices
        assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
        assert choice.finish_reason == expected.finish_reason
        assert reply.usage.prompt_tokens == len(prompt)
        assert reply.usage.completion_tokens == len(expected.tokens)


def test_parts_and_the_developer_role(client, loaded):
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a\nb"}]
    reply = client.chat.completions.create(model="chat", messages=messages, max_completion_tokens=7)
    assert reply.choices[0].message.content == loaded("chat").generate(plain, max_tokens=7).text


def test_completions_of_several_prompts(client, loaded):
    prompts, generate = ["Once", "The end"], loaded("chat").generate
    expected = [x + generate(x, **SAMPLED | {"seed": n}).text for x in prompts for n in (5, 6)]
    asked = {"model": "chat", "prompt": prompts, "n": 2, "echo": True, **SAMPLED}
    assert [each.text for each in client.completions.create(**asked).choices] == expected
    texts = [""] * 4
    for chunk in client.completions.create(**asked, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected
    by_ids = client.completions.create(model="chat", prompt=[9, 8], extra_body={"ignore_eos": True})
    assert by_ids.choices[0].text == generate([9, 8], max_tokens=16, ignore_eos=True).text


def test_response_format(client, loaded):
    schema = CITY | {"additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    reply = client.chat.completions.create(model="chat", messages=CHAT, response_format=form)
    assert reply.choices[0].message.content == loaded("chat").generate(CHAT, schema=schema).text
    assert json.loads(reply.choices[0].message.content)["city"] in ("Oslo", "Rome")
    free = {"response_format": {"type": "json_object"}, "max_tokens": 3}
    reply = client.chat.completions.create(model="chat", messages=CHAT, **free)
    assert reply.choices[0].message.content.startswith("{")


def test_only_a_strict_schema_refuses_what_cannot_be_enforced(serve):
    server, schema = serve("chat"), {"type": "array", "uniqueItems": True}
    for strict, status in (False, 200), (True, 400):
        form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        asked = {"messages": CHAT, "max_tokens": 1, "response_format": form}
        assert server("/v1/chat/completions", asked).status == status


def test_hugging_faces_client_needs_only_the_address(serve, loaded):
    url = serve("chat", "embed").url
    messages = [*CHAT, {"role": "assistant", "content": None}, *CHAT]
    reply = InferenceClient(base_url=url, token="-").chat_completion(messages, max_tokens=4)
    messages[1]["content"] = ""
    assert reply.choices[0].message.content == loaded("chat").generate(messages, max_tokens=4).text
    for address in url, f"{url}/models/embed":
        found = InferenceClient(address, token="-").feature_extraction("in", normalize=False)
        np.testing.assert_allclose(found[0], loaded("embed").encode("in"), atol=2e-6)


def test_a_tool_is_called_and_its_result_is_read(client, loaded):
    asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    (expected,) = loaded("chat").generate(CHAT, **asked).tool_calls
    whole = client.chat.completions.create(model="chat", messages=CHAT, **asked)
    with client.chat.completions.stream(model="chat", messages=CHAT, **asked) as stream:
        assert [x.type for x in stream].count("tool_calls.function.arguments.done") == 1
        streamed = stream.current_completion_snapshot
    for (choice,) in whole.choices, streamed.choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert (call.function.name, call.function.arguments) == ("weather", expected.arguments)

    said = whole.choices[0].message
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "Sunny"}
    reply = client.chat.completions.create(
        model="chat", messages=[*CHAT, said, result], tools=TOOLS, max_tokens=8
    )
    own = loaded("chat").generate([*CHAT, said.model_dump(), result], tools=TOOLS, max_tokens=8)
    assert reply.choices[0].message.content == own.text


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"logprobs": True}, "'logprobs' is not supported"),
        ({"reasoning_effort": "high"}, "'reasoning_effort' is not supported"),
        ({"store": True}, "'store' is not supported"),
        ({"temperature": 3}, "temperature"),
        ({"n": 129}, "129 replies"),
        ({"logit_bias": {"400": 1}}, "an id in logit_bias"),
        ({"tool_choice": "required"}, "tool_choice must be"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "no variable 'enable_thinking'"),
        ({"response_format": {"type": "json_schema"}}, "response_format has a json_schema"),
        ({"messages": [{"role": "user", "content": "ab " * 600}]}, "context is 600 tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ],
)
def test_what_is_not_honoured_is_an_error(serve, extra, message):
    reply = serve("chat")("/v1/chat/completions", {"messages": CHAT, "stream": True} | extra)
    assert reply.status in (400, 413)
    assert message in reply.error


def test_parameters_that_ask_for_nothing_are_taken(serve):
    server, idle = serve("chat"), {"logprobs": False, "user": "u", "store": False, "audio": None}
    assert server("/v1/chat/completions", {"messages": CHAT, "max_tokens": 1} | idle).status == 200
    assert server("/v1/completions", {"prompt": "a", "logprobs": 0}).status == 400
