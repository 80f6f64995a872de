"""For each task, the JSON Schema of its inputs and its answer on /invocations, and an example."""

from dataclasses import dataclass, field
from typing import Any

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
NUMBER: Schema = {"type": "number"}
INTEGER: Schema = {"type": "integer"}
FLAG: Schema = {"type": "boolean"}
NULL: Schema = {"type": "null"}


def array(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def record(optional: dict[str, Schema] | None = None, /, **required: Schema) -> Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def one_or_many(item: Schema, depth: int = 1) -> Schema:
    """An item, or a list of them, or up to `depth` lists within one another."""
    return either(item, array(item if depth == 1 else one_or_many(item, depth - 1)))


@dataclass(frozen=True)
class TaskSchema:
    inputs: Schema
    answer: Schema
    example: Any = None  # of `inputs`, unless that holds a file
    parameters: dict[str, Any] = field(default_factory=dict)  # that the example needs


VECTOR = array(NUMBER)
LABEL = record(label=TEXT, score=either(NUMBER, NULL))
RANK = record({"text": TEXT}, index=INTEGER, score=NUMBER)
CHAT = array(record(role=TEXT, content={}))

_TEXTS = one_or_many(TEXT)
_FILE: Schema = {"type": "string", "contentEncoding": "base64"}
_FILES = one_or_many(_FILE)
_SOUNDS = one_or_many(either(_FILE, VECTOR, record({"raw": VECTOR, "array": VECTOR}, sampling_rate=INTEGER)))
_PAIRS = one_or_many(either(TEXT, record({"text_pair": TEXT}, text=TEXT)))
_LABELS = one_or_many(LABEL, 2)
_NUMBERS = one_or_many(VECTOR, 3)
_POSITION = either(INTEGER, NULL)
_SPAN = record(answer=TEXT, score=NUMBER, start=INTEGER, end=INTEGER)
_BOX = record(label=TEXT, score=NUMBER, box=record(xmin=NUMBER, ymin=NUMBER, xmax=NUMBER, ymax=NUMBER))
_EMBEDDING = either(_NUMBERS, one_or_many(record(indices=array(INTEGER), values=VECTOR)))
_ENTITY = record({"entity": TEXT, "entity_group": TEXT}, word=TEXT, score=NUMBER, start=_POSITION, end=_POSITION)
_ASKED_OF_PICTURE = one_or_many(either(_FILE, record({"image": _FILE}, question=TEXT)))
_CANDIDATES = {"candidate_labels": ["animal", "food", "vehicle"]}
_STORY = "The ferry left Oslo at nine, an hour late, because Ada Berg, its captain, waited for the fog to lift."


def _written(name: str) -> Schema:
    return one_or_many(record(**{name: either(TEXT, CHAT)}), 2)


_EMBEDDINGS = TaskSchema(
    either(_TEXTS, record(source_sentence=TEXT, sentences=array(TEXT))),
    either(record(embeddings=_EMBEDDING), record(similarities=VECTOR)),
    "Bees make honey.",
)
_WITH_PICTURES = TaskSchema(either(CHAT, array(CHAT), {"type": ["string", "object"]}), _written("generated_text"))
TASKS = {
    "text-classification": TaskSchema(_PAIRS, _LABELS, "The soup was lovely."),
    "zero-shot-classification": TaskSchema(
        _TEXTS,
        one_or_many(record(sequence=TEXT, labels=array({"type": ["string", "integer"]}), scores=VECTOR)),
        "I was charged twice.",
        {"candidate_labels": ["billing", "delivery", "praise"]},
    ),
    "token-classification": TaskSchema(
        one_or_many(TEXT, 2), array(one_or_many(_ENTITY)), _STORY, {"aggregation_strategy": "simple"}
    ),
    "question-answering": TaskSchema(
        one_or_many(record(question=_TEXTS, context=_TEXTS)),
        one_or_many(_SPAN, 2),
        {"question": "Why was the ferry late?", "context": _STORY},
    ),
    "fill-mask": TaskSchema(
        _TEXTS,
        one_or_many(record(sequence=TEXT, score=NUMBER, token=INTEGER, token_str=TEXT), 3),
        "Bees make [MASK].",
    ),
    "feature-extraction": TaskSchema(_TEXTS, _NUMBERS, "Bees make honey."),
    "sentence-embeddings": _EMBEDDINGS,
    "sentence-similarity": TaskSchema(
        _EMBEDDINGS.inputs,
        _EMBEDDINGS.answer,
        {"source_sentence": "Bees make honey.", "sentences": ["Honey comes from hives.", "The ferry is late."]},
    ),
    "text-ranking": TaskSchema(
        either(record(query=TEXT, texts=array(TEXT)), _PAIRS),
        either(array(RANK), _LABELS),
        {"query": "Who makes honey?", "texts": ["The ferry is late.", "Bees make honey."]},
    ),
    "text-generation": TaskSchema(
        one_or_many(either(TEXT, CHAT)), _written("generated_text"), "Once upon a time", {"max_new_tokens": 40}
    ),
    "text2text-generation": TaskSchema(_TEXTS, _written("generated_text"), _STORY),
    "summarization": TaskSchema(_TEXTS, _written("summary_text"), _STORY),
    "translation": TaskSchema(_TEXTS, _written("translation_text"), "The ferry is late."),
    "table-question-answering": TaskSchema(
        one_or_many(record(query=_TEXTS, table={"type": ["object", "array"]})),
        one_or_many(record(answer=TEXT), 2),
        {"query": "Who is the captain?", "table": {"name": ["Ada", "Bo"], "job": ["captain", "cook"]}},
    ),
    "text-to-audio": TaskSchema(
        either(_TEXTS, CHAT), one_or_many(record(audio=_NUMBERS, sampling_rate=INTEGER)), "The ferry is late."
    ),
    "text-to-image": TaskSchema(_TEXTS, one_or_many(_FILE, 2), "A red kite over a harbour"),
    "image-classification": TaskSchema(_FILES, _LABELS),
    "image-feature-extraction": TaskSchema(_FILES, one_or_many(_NUMBERS)),
    "zero-shot-image-classification": TaskSchema(_FILES, _LABELS, parameters=_CANDIDATES),
    "object-detection": TaskSchema(_FILES, one_or_many(_BOX, 2)),
    "zero-shot-object-detection": TaskSchema(
        one_or_many(either(_FILE, record(image=_FILE))), one_or_many(_BOX, 2), parameters=_CANDIDATES
    ),
    "image-segmentation": TaskSchema(_FILES, one_or_many(record(label=TEXT, mask=_FILE), 2)),
    "mask-generation": TaskSchema(_FILES, one_or_many(record(masks=array({}), scores=VECTOR))),
    "depth-estimation": TaskSchema(_FILES, one_or_many(record(predicted_depth=_NUMBERS, depth=_FILE))),
    "keypoint-matching": TaskSchema(one_or_many(array(_FILE)), one_or_many(record(score=NUMBER), 2)),
    "image-to-image": TaskSchema(_FILES, _FILES),
    "image-to-text": TaskSchema(_FILES, _written("generated_text")),
    "image-text-to-text": _WITH_PICTURES,
    "any-to-any": _WITH_PICTURES,
    "visual-question-answering": TaskSchema(
        _ASKED_OF_PICTURE,
        one_or_many(record({"score": NUMBER}, answer=TEXT), 2),
        parameters={"question": "What is it?"},
    ),
    "document-question-answering": TaskSchema(
        _ASKED_OF_PICTURE,
        one_or_many(record(answer=either(TEXT, NULL)), 2),
        parameters={"question": "What is the total?"},
    ),
    "automatic-speech-recognition": TaskSchema(
        _SOUNDS, one_or_many(record({"chunks": array(record(text=TEXT))}, text=TEXT))
    ),
    "audio-classification": TaskSchema(_SOUNDS, _LABELS),
    "zero-shot-audio-classification": TaskSchema(_SOUNDS, _LABELS, parameters=_CANDIDATES),
    "video-classification": TaskSchema(_FILES, _LABELS),
}
FILE_ANSWERS = {"text-to-image": "image/png", "image-to-image": "image/png", "text-to-audio": "audio/wav"}
_UNKNOWN = TaskSchema({}, {}, "Some text.")


def general_name(task: str | None) -> str | None:
    """A task's name in these tables, which for translation_en_to_de and its like has no languages."""
    return "translation" if task and task.startswith("translation") else task


def schema_of(task: str | None) -> TaskSchema:
    """A script's own task, or one that is newer than this table, may take and give anything."""
    return TASKS.get(general_name(task) or "", _UNKNOWN)
