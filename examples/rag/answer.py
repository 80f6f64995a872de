"""Answer a question from documents: index them, retrieve, rerank, and answer under a schema, all on one server.

pip install cohere langchain-openai
sagemaker-hf serve --models examples/rag/models.yaml
python examples/rag/answer.py http://127.0.0.1:8080 "When does the last ferry leave?"

Name text files after the question to search their paragraphs instead of the notes below.
"""

import sys
from pathlib import Path
from typing import Literal

import cohere
import openai
import pydantic
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

NOTES = [
    "The first ferry leaves the harbour at 6:30.",
    "The last ferry leaves the harbour at 22:15.",
    "Bicycles travel free, and dogs must be on a lead.",
    "The cafe on board closes at 21:00.",
    "A return ticket costs 14 euros, and children under six pay nothing.",
    "Crossings are cancelled when the wind is stronger than force 8.",
]


def index(url, passages):
    # Without the last option, LangChain would send the token ids of OpenAI's own tokenizer.
    embeddings = OpenAIEmbeddings(model="embed", base_url=f"{url}/v1", api_key="none", check_embedding_ctx_length=False)
    return InMemoryVectorStore.from_texts(passages, embeddings)


def retrieve(url, store, question):
    """Embeddings find a few candidates quickly. The reranker then reads each one together with the question."""
    found = [document.page_content for document in store.similarity_search(question, k=4)]
    ranked = cohere.ClientV2("none", base_url=url).rerank(model="rerank", query=question, documents=found, top_n=2)
    return [found[result.index] for result in ranked.results]


def answer(url, passages, question):
    class Answer(pydantic.BaseModel):
        source: Literal[tuple(passages)]  # so the model cannot cite a passage that it was not given
        answer: str = pydantic.Field(max_length=100)

    notes = "\n".join(passages)
    prompt = f"{notes}\n\n{question} Reply in JSON, with the sentence that says so and a short answer."
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    return client.responses.parse(model="chat", input=prompt, text_format=Answer, temperature=0).output_parsed


def main(url, question, *files):
    paragraphs = [one.strip() for file in files for one in Path(file).read_text("utf-8-sig").split("\n\n")]
    store = index(url, list(filter(None, paragraphs)) or NOTES)
    print(answer(url, retrieve(url, store, question), question).model_dump_json(indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
