"""Answer a question from a few notes, with embeddings, a reranker and a chat model on one port.

pip install langchain-openai
sagemaker-hf serve --models examples/langchain/models.yaml
python examples/langchain/answer.py http://127.0.0.1:8080 "When does the last ferry leave?"
"""

import sys

import httpx
from langchain_core.documents import BaseDocumentCompressor
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

NOTES = [
    "The first ferry leaves the harbour at 6:30.",
    "The last ferry leaves the harbour at 22:15.",
    "Bicycles travel free, and dogs must be on a lead.",
    "The cafe on board closes at 21:00.",
]


class Reranker(BaseDocumentCompressor):
    """Keeps the document that the model ranks first."""

    url: str

    def compress_documents(self, documents, query, callbacks=None):
        call = {"query": query, "texts": [document.page_content for document in documents]}
        ranks = httpx.post(f"{self.url}/rerank", json=call, timeout=60).raise_for_status().json()
        return [documents[ranks[0]["index"]]]


def main(url, question):
    server = {"base_url": f"{url}/v1", "api_key": "none"}
    # Otherwise LangChain would send the token ids of OpenAI's own tokenizer.
    embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **server)
    found = InMemoryVectorStore.from_texts(NOTES, embeddings).similarity_search(question, k=3)
    (best,) = Reranker(url=f"{url}/models/rerank").compress_documents(found, question)
    print("Found:", best.page_content)

    prompt = ChatPromptTemplate([("user", "{note}\n\nAnswer in one sentence: {question}")])
    chain = prompt | ChatOpenAI(model="chat", temperature=0, max_tokens=40, **server) | StrOutputParser()
    for text in chain.stream({"note": best.page_content, "question": question}):
        print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
