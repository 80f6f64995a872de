"""Calls of every route that a text encoder answers, over all its parameters. This module imports no framework.

Run as a program, it prints the answers of some folders, and which frameworks were imported for them.
"""

import json
import random
import sys

from sagemaker_hf_inference.testing import Client

SHORT, ODD = "Ada Lovelace lives in Oslo, it 's said.", "  Ünï ﬁne <mask> [MASK] 世界 🙂\tcatamaran-like <new> "
MASKED, LONG = "A <mask> [MASK] day.", "Bees make <mask> [MASK] honey in the hives of New York. " * 5
INPUTS = [
    *(SHORT, ODD, MASKED, LONG, "", "\ud800", 7, [], [MASKED], [MASKED, ODD + MASKED, LONG], "word " * 900),
    *({"text": SHORT, "text_pair": one} for one in (ODD, LONG, "")),
    *({"question": "Who lives there?", "context": one} for one in (SHORT, ODD, LONG)),
    {"query": SHORT, "texts": [ODD, LONG, "No."]},
    {"query": "word " * 900, "texts": ["No."]},
    {"source_sentence": SHORT, "sentences": [ODD, LONG]},
    {"input_ids": [5, 6, 7]},
    [SHORT.split(), LONG.split()],
]
_FLAGS = (
    "wait_for_model use_cache return_all_scores is_split_into_words return_tensors add_special_tokens verbose padding "
    "split_special_tokens return_length return_token_type_ids return_attention_mask return_special_tokens_mask "
    "return_offsets_mapping return_overflowing_tokens return_documents multi_label multi_class grouped_entities "
    "ignore_subwords normalize normalize_embeddings handle_impossible_answer align_to_words"
)
_COUNTS = (
    "batch_size num_workers top_k topk pad_to_multiple_of stride max_tokens_per_doc max_chunks_per_doc dimensions "
    "truncate_dim max_answer_len max_question_len doc_stride"
)
_TOKENIZING = [{"truncation": True, "max_length": 20}, {"add_special_tokens": False}, {"split_special_tokens": True}]
VALUES = {
    **{name: [True, False] for name in _FLAGS.split()},
    **{name: [1, 3, 16] for name in _COUNTS.split()},
    **{name: ["left", "right"] for name in ("padding_side", "truncation_side")},
    **{name: [2, 24, 1000] for name in ("max_length", "max_seq_len")},
    **dict.fromkeys(("tokenizer_kwargs", "tokenize_kwargs"), _TOKENIZING),
    "truncation": [True, False, "only_first", "only_second"],
    "function_to_apply": ["sigmoid", "Softmax", "none"],
    "long_text": ["mean", "max"],
    "candidate_labels": ["one", ["a", 2, "c"], " , "],
    "hypothesis_template": ["About {}.", "No place."],
    "aggregation_strategy": ["none", "Simple", "first", "average", "max"],
    "ignore_labels": [[], ["PER", "B-LOC"]],
    "delimiter": ["", "--"],
    "targets": ["the", ["the", "catamaran", ""], []],
    "prompt": ["", "Find: "],
    "prompt_name": ["query", "unknown"],
    "output_value": ["token_embeddings", "sentence_embedding"],
}
_ROUTES = [
    ("GET", "/info", b""),
    ("GET", "/openapi.json", b""),
    ("GET", "/v2/models/model", b""),
    *(("POST", "/tokenize", {"inputs": [SHORT, ODD, ""], "add_special_tokens": one}) for one in (True, False)),
    *(("POST", path, {"inputs": [SHORT, ODD]}) for path in ("/embed", "/embed_all", "/embed_sparse", "/predict")),
    ("POST", "/v1/embeddings", {"input": [SHORT, LONG]}),
    ("POST", "/rerank", {"query": SHORT, "texts": [ODD, LONG], "truncate": True}),
    ("POST", "/v2/rerank", {"query": SHORT, "documents": [ODD, LONG], "max_tokens_per_doc": 9}),
]
_MIXED_CALLS = 20


def answers_of(folder):
    """Each call with its status, its headers that depend on the model, and its body."""
    with Client(folder, max_text_length=4000) as client:
        names = sorted(client._model.description.facts.parameters)
        always = {"candidate_labels": "tea, rain"} if "candidate_labels" in names else {}

        def send(method, path, body):
            response = client.request(method, path, body)
            answer = response.json()
            for name in ("model_id", "id") if isinstance(answer, dict) else ():
                answer.pop(name, None)
            headers = {
                name: value for name, value in response.headers.items() if "truncated" in name or "tokens" in name
            }
            return [f"{path} {body!r:.2000}", response.status_code, headers, answer]

        def ask(inputs, parameters):
            return send("POST", "/invocations", {"parameters": always | parameters, "inputs": inputs})

        answers = [ask(one, {}) for one in INPUTS]
        usual = [
            one for one, answer in zip(INPUTS, answers, strict=True) if answer[1] == 200 or "reads" in str(answer[3])
        ]
        chance, each = random.Random(0), [(name, value) for name in names for value in (*VALUES[name], None)]
        answers += [ask(chance.choice(usual), {name: value}) for name, value in each]
        answers += [ask(chance.choice(usual), dict(chance.sample(each, 3))) for _ in range(_MIXED_CALLS)]
        if "is_split_into_words" in names:
            options = [{"delimiter": "--"}, {"aggregation_strategy": "max"}]
            answers += [ask(INPUTS[-1], {"is_split_into_words": True} | one) for one in options]
        return answers + [send(*route) for route in _ROUTES]


if __name__ == "__main__":
    found = {folder: answers_of(folder) for folder in sys.argv[1:]}
    print(json.dumps([found, sorted({"torch", "transformers"} & sys.modules.keys())]))
