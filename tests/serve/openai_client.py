"""Drives a server with the official client. The arguments are its base URL and its key.

The model has random weights, so only a grammar makes it say anything in particular.
"""

import json
import sys
import unittest

import jsonschema
import openai
import pydantic

URL, KEY = sys.argv[1:3]
client = openai.OpenAI(base_url=URL, api_key=KEY, max_retries=0, timeout=120)
HELLO = [{"role": "user", "content": "Hello"}]
PLAIN = {"chat_template_kwargs": {"enable_thinking": False}}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHORT = {"type": "string", "maxLength": 5}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=SHORT, age={"type": "integer", "minimum": -3, "maximum": 120}),
    {"type": "array", "items": {"enum": ["red", "é", None, 3]}, "minItems": 1, "maxItems": 3},
    record(a={"anyOf": [{"type": "boolean"}, {"type": "string", "pattern": "^[a-f]{2}-[0-9]$"}]}),
    {**record(at={"$ref": "#/$defs/point"}), "$defs": {"point": record(x=DIGIT, y=DIGIT)}},
]
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": record(city={"enum": ["Oslo", "Lima"]})}},
    {"type": "function", "function": {"name": "add", "parameters": record(a=DIGIT, b=DIGIT)}},
]


def chat(messages=HELLO, extra=None, **options):
    options = {"model": "tiny", "max_tokens": 300, "seed": 7, **options}
    return client.chat.completions.create(messages=messages, extra_body={**PLAIN, **(extra or {})}, **options)


def gathered(**options):
    """A streamed answer, as the client's own helper joins it."""
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 300, "seed": 7, "extra_body": PLAIN, **options}
    with client.chat.completions.stream(**options) as stream:
        return stream.until_done().current_completion_snapshot


class Client(unittest.TestCase):
    def test_models_and_errors(self):
        self.assertEqual([model.id for model in client.models.list()], ["tiny"])
        self.assertEqual(client.models.retrieve("tiny").object, "model")
        self.assertRaises(openai.NotFoundError, chat, model="other")
        self.assertRaises(openai.AuthenticationError, client.with_options(api_key="wrong").models.list)
        self.assertRaisesRegex(openai.BadRequestError, "reasoning_effort", chat, reasoning_effort="low")

    def test_a_stream_joins_to_the_whole_answer(self):
        options = {"n": 3, "max_tokens": 24, "logprobs": True, "top_logprobs": 2}
        whole, streamed = chat(**options), gathered(**options, stream_options={"include_usage": True})
        openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
        self.assertEqual(len({choice.message.content for choice in whole.choices}), 3)
        self.assertEqual(whole.choices[0].message, chat(max_tokens=24).choices[0].message)
        self.assertEqual(whole.usage.completion_tokens, sum(len(it.logprobs.content) for it in whole.choices))
        self.assertEqual(whole.usage.total_tokens, streamed.usage.total_tokens)
        for one, other in zip(whole.choices, sorted(streamed.choices, key=lambda it: it.index), strict=True):
            self.assertEqual((one.message.content, one.finish_reason), (other.message.content, other.finish_reason))
            self.assertEqual(one.logprobs.content, other.logprobs.content)
            self.assertEqual({len(entry.top_logprobs) for entry in one.logprobs.content}, {2})

    def test_bytes_spell_the_text(self):
        choice = chat(logprobs=True, extra={"structured_outputs": {"choice": ["日本語"]}}).choices[0]
        self.assertEqual(choice.message.content, "日本語")
        self.assertEqual(b"".join(bytes(entry.bytes) for entry in choice.logprobs.content[:-1]), "日本語".encode())

    def test_completions_batch_and_stop(self):
        options = {"model": "tiny", "seed": 1, "extra_body": {"guided_regex": "[a-z]{6} END OF it"}, "max_tokens": 30}
        both = client.completions.create(prompt=["one", "two"], n=2, stop="END OF", **options)
        self.assertEqual(
            [(it.index, len(it.text), it.finish_reason) for it in both.choices], [(i, 7, "stop") for i in range(4)]
        )
        chunks = client.completions.create(prompt="two", stop=["END OF"], stream=True, **options)
        self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), both.choices[2].text)

    def test_content_parts_read_like_text(self):
        parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
        self.assertEqual(chat(parts, max_tokens=8).choices, chat(max_tokens=8).choices)

    def test_a_session_keeps_its_cache_until_it_is_deleted(self):
        session = {"session_id": "talk", "cache_salt": "talk"}
        messages = [{"role": "user", "content": "Tell me a story. " * 10}]
        first = chat(messages, session, max_tokens=4)
        messages += [first.choices[0].message, {"role": "user", "content": "Go on."}]
        second = chat(messages, session, max_tokens=4)
        self.assertEqual(first.usage.prompt_tokens_details.cached_tokens, 0)
        self.assertGreater(second.usage.prompt_tokens_details.cached_tokens, first.usage.prompt_tokens / 2)
        fresh = chat(messages, {"cache_salt": "talk", "bypass_cache": True}, max_tokens=4)
        self.assertEqual((fresh.choices, fresh.usage.prompt_tokens_details.cached_tokens), (second.choices, 0))
        self.assertTrue(client.delete("/sessions/talk", cast_to=object)["deleted"])
        self.assertRaises(openai.NotFoundError, client.delete, "/sessions/talk", cast_to=object)

    def test_tool_calls_round_trip(self):
        for tool, choice in [
            (None, "required"),
            *((it, {"type": "function", "function": it["function"]}) for it in TOOLS),
        ]:
            options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
            answer = chat(**options).choices[0]
            (call,) = answer.message.tool_calls
            self.assertEqual((answer.finish_reason, answer.message.content), ("tool_calls", None))
            called = next(it for it in TOOLS if it["function"]["name"] == call.function.name)
            self.assertIn(tool, (None, called))
            jsonschema.validate(json.loads(call.function.arguments), called["function"]["parameters"])
            (streamed,) = gathered(**options).choices[0].message.tool_calls
            self.assertEqual(
                (streamed.function.name, streamed.function.arguments), (call.function.name, call.function.arguments)
            )

        messages = [*HELLO, answer.message, {"role": "tool", "tool_call_id": call.id, "content": "42"}]
        after = chat(messages, {"return_token_ids": True}, tools=TOOLS, max_tokens=2)
        seen = client.post(
            URL.removesuffix("v1") + "detokenize", body={"tokens": after.prompt_token_ids}, cast_to=object
        )
        self.assertRegex(seen["prompt"], r'(?s)<tool_call>\n\{"name": "add", "arguments": \{"a".*<tool_response>\n42')

    def test_a_reply_with_tools_and_a_format_is_one_or_the_other(self):
        wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMAS[1]}}
        choices = chat(tools=TOOLS, response_format=wanted, parallel_tool_calls=False, n=24, temperature=2).choices
        self.assertEqual({choice.finish_reason for choice in choices}, {"stop", "tool_calls"})
        for message in (choice.message for choice in choices):
            if message.tool_calls:
                self.assertEqual((len(message.tool_calls), message.content), (1, None))
            else:
                jsonschema.validate(json.loads(message.content), SCHEMAS[1])

    def test_reasoning_is_kept_apart(self):
        # The grammar allows this answer, or reasoning before it. Either way the reply opens with the tag.
        body = {"guided_choice": ["<think>?"], "chat_template_kwargs": {"enable_thinking": True}}
        whole = chat(extra=body, max_tokens=30).choices[0].message
        self.assertTrue(whole.reasoning and "<think>" not in whole.reasoning)
        self.assertEqual((whole.reasoning_content, whole.content), (whole.reasoning, ""))
        deltas = [chunk.choices[0].delta for chunk in chat(extra=body, max_tokens=30, stream=True)]
        self.assertEqual("".join(getattr(delta, "reasoning", "") for delta in deltas), whole.reasoning)

    def test_two_hundred_sampled_answers_match_their_schemas(self):
        for schema in SCHEMAS:
            wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
            choices = chat(response_format=wanted, n=50, temperature=1.2).choices
            self.assertEqual([choice.finish_reason for choice in choices], ["stop"] * 50)
            self.assertGreater(len({choice.message.content for choice in choices}), 5)
            for choice in choices:
                jsonschema.validate(json.loads(choice.message.content), schema)

    def test_a_pydantic_model_is_parsed(self):
        class Verdict(pydantic.BaseModel):
            guilty: bool

        answer = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict, extra_body=PLAIN)
        self.assertIsInstance(answer.choices[0].message.parsed, Verdict)


unittest.main(argv=sys.argv[:1])
