"""Whatever a schema's grammar allows, validators accept. A schema that cannot be enforced whole is refused."""

import datetime
import enum
import json
import pathlib
import random
from types import SimpleNamespace
from typing import Annotated, Literal

import pydantic
import pytest
import tokenizers
import transformers
from jsonschema import Draft202012Validator as Validator
from openai import pydantic_function_tool
from pydantic import BaseModel, Field

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import GenerationRequest, Grammar
from sagemaker_hf_inference.generation.grammar import Grammars
from sagemaker_hf_inference.generation.tools import Tools


class Post(BaseModel):
    kind: Literal["post"] = "post"
    likes: Annotated[int, Field(ge=0, le=9, title="Likes", examples=[{"oneOf": 1}])] = 0


class Link(BaseModel):
    format: bool = False
    kind: Literal["link", "url"] = "link"


class Poll(BaseModel):
    kind: Literal["poll"] = "poll"
    state: Literal["open"] = "open"


class ClosedPoll(BaseModel):
    kind: Literal["poll"] = "poll"
    state: Literal["closed"] = "closed"


Item = Annotated[Post | Link | Annotated[Poll | ClosedPoll, Field(discriminator="state")], Field(discriminator="kind")]


class Feed(BaseModel):
    """Some items."""

    first: Item = Field(description="The newest")
    pinned: Item | None = None
    others: Annotated[list[Item], Field(max_length=2)] = []


class Thread(BaseModel):
    kind: Literal["thread"] = "thread"
    reply: "Annotated[Post | Thread, Field(discriminator='kind')]"


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


@pytest.fixture(scope="module")
def grammars():
    """Its tokens are single bytes, so that a random walk reaches every corner of a grammar."""
    letters = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: place for place, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    return Grammars(tokenizer, SimpleNamespace(vocab_size=len(letters)), [0])


def answers(grammars, schema, count=25):
    """Random texts that a schema's grammar allows, with a liking for the characters that close something."""
    chance, texts = random.Random(0), []
    weights = [40 if piece in b'"]}@' else 1 if piece.isascii() else 0.01 for piece in grammars.pieces]
    for _ in range(count):
        constraint, ids = grammars.constraint(Grammar("json", schema)), []
        while not ids or ids[-1]:
            allowed = constraint.next_mask(ids[-1] if ids else 0).nonzero()[0].tolist()
            ids += chance.choices(allowed, [weights[token] for token in allowed])
        texts.append(b"".join(grammars.pieces[token] for token in ids[:-1]).decode())
        Validator(schema, format_checker=Validator.FORMAT_CHECKER).validate(json.loads(texts[-1]))
    return texts


def allows(grammars, schema, value):
    constraint = grammars.constraint(Grammar("json", schema))
    ids = [*(grammars.pieces.index(bytes([byte])) for byte in json.dumps(value).encode()), 0]
    return all(constraint.next_mask(last)[token] for last, token in zip([0, *ids], ids, strict=False))


def langchains_tool(model, **options):
    from langchain_core.utils.function_calling import convert_to_openai_tool  # which only the main environment has

    return convert_to_openai_tool(model, **options)


WRITERS = {
    "pydantic": lambda model: model.model_json_schema(),
    "openai": lambda model: pydantic_function_tool(model)["function"]["parameters"],
    "langchain": lambda model: langchains_tool(model)["function"]["parameters"],
    "strict langchain": lambda model: langchains_tool(model, strict=True)["function"]["parameters"],
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_union_whose_tags_have_defaults(grammars, writer):
    feeds = map(Feed.model_validate_json, answers(grammars, WRITERS[writer](Feed)))
    assert {type(feed.first) for feed in feeds} >= {Post, Link, Poll}


def test_a_union_that_holds_itself_as_a_tools_arguments(grammars):
    tool = {"type": "function", "function": {"name": "show", "parameters": Thread.model_json_schema()}}
    asked = Tools.chosen([tool], "required", allows_several=False).added_to(GenerationRequest())
    calls = map(json.loads, answers(grammars, asked.sampling.grammar.value))
    assert {type(Thread.model_validate(call["arguments"]).reply) for call in calls} == {Post, Thread}


@pytest.mark.parametrize(
    "kind",
    [
        *(datetime.date, datetime.time, pydantic.AwareDatetime, pydantic.UUID4, pydantic.Base64Bytes, pathlib.Path),
        datetime.timedelta,
        *(bytes, pydantic.SecretStr, dict[Colour, bool], dict[pydantic.UUID1, None], tuple[bool, Colour], Item),
    ],
)
def test_pydantic_reads_what_its_schema_allows(grammars, kind):
    adapter = pydantic.TypeAdapter(kind)
    assert len({repr(adapter.validate_json(text)) + text for text in answers(grammars, adapter.json_schema())}) > 3


def text(**keywords):
    return {"type": "string", **keywords}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def tagged(tag):
    return {"properties": {"tag": {"enum": tag}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (text(format="date"), ["2024-02-29", "2000-02-29", "0001-12-31"], ["2023-02-29", "1900-02-29", "0000-01-01"]),
        (text(format="date-time"), ["2024-05-01T23:59:59.5+02:00"], ["2024-05-01T23:59:60Z"]),
        (text(format="url"), ["https://example.com/a?b"], ["no address"]),
        (text(format="ends_with", allOf=[{"pattern": "^a"}, {"pattern": "z$"}]), ["abz"], ["ab"]),
        (text(pattern=r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"), ["-1.5", ".5"], ["", "-."]),
        (text(pattern=r"^(?!\.)(?!.*\.\.)[a.]*@b$", format="other"), ["a.a@b"], [".a@b", "a..a@b"]),
        (text(pattern=r"^(?=.*[A-Z])(?=.*\d)\w{3}$"), ["a1B"], ["a1b", "aBc"]),
        (Feed.model_json_schema(), [{"first": {"kind": "poll", "state": "closed"}}], [{"first": {"kind": "poll"}}]),
        ({"type": "integer", "format": "int32"}, [1], ["1"]),
        ({"type": "object", "propertyNames": text(), "additionalProperties": text()}, [{"a": "b"}], [{"a": 1}]),
        ({"anyOf": [{"not": {}}, text()]}, ["a"], [1]),
        ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
        ({"oneOf": [{"const": place, "title": "A"} for place in range(900)]}, [899], [900]),
        ({"oneOf": [text(), {"type": "integer"}, closed(a=text()), closed(b=text())]}, ["a", 1, {"b": ""}], [{}]),
        ({"oneOf": [closed(a=closed(b=text())), closed(a=closed(b={"type": "null"}))]}, [{"a": {"b": None}}], [{}]),
        ({"type": "object", "oneOf": [tagged([1, 2]), tagged([3])]}, [{"tag": 2}, {"tag": 3}], [{}]),
        ({"oneOf": [text(), {"type": "null"}], "anyOf": [text(), {"const": 1}]}, ["a"], [None, 1]),
        (closed(a={"oneOf": [text(), {"const": 1}]}, b={"$ref": "#/properties/a/oneOf/1"}), [{"a": "", "b": 1}], [{}]),
        ({"$ref": "#it", "$defs": {"a": text(**{"$anchor": "it"}), "unused": {"not": text()}}}, ["a"], [1]),
        ({"$ref": "a.json", "$defs": {"b": {}, "a": {"$id": "a.json", "$ref": "#/$defs/b", "$defs": {"b": text()}}}},
         ["a"], [1]),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, [1], [2]),
    ],
)  # fmt: skip
def test_what_a_schema_allows(grammars, schema, good, bad):
    assert [value for value in good + bad if allows(grammars, schema, value)] == good


@pytest.mark.parametrize(
    ("schema", "advice"),
    [
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 'Use "anyOf"'),
        ({"oneOf": [text(), text()], "x-guidance": {"coerce_one_of": True, "lenient": True}}, 'Use "anyOf"'),
        ({"type": "object", "oneOf": [tagged([1, 2]), tagged([2.0])], "discriminator": {"propertyName": "tag"}}, "any"),
        ({"oneOf": [tagged([1]), tagged([2])]}, 'Use "anyOf"'),  # as a number suits both
        ({"oneOf": [{"$ref": "#"}, text()]}, "defined by itself"),
        ({"oneOf": [closed(**{f"a{place}": text()}) for place in range(600)]}, "too large"),
        ({"oneOf": 1}, "wrong type"),
        (pydantic.TypeAdapter(set[int]).json_schema(), "use a list"),
        ({"dependencies": {"a": ["b"]}}, '"anyOf"'),
        ({"propertyNames": {"maxLength": 2}}, '"additionalProperties"'),
        (text(format="jwt"), 'Give a "pattern"'),
        (text(pattern="a(?!b)"), "look-ahead"),
        ({"$ref": "other.json"}, '"[$]defs"'),
    ],
)
def test_a_refusal_says_what_to_change(grammars, schema, advice):
    with pytest.raises(InferenceError, match=advice) as refusal:
        grammars.constraint(Grammar("json", schema)).next_mask(0)
    assert refusal.value.status == 400
