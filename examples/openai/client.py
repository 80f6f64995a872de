"""OpenAI's own client against two of our servers: python client.py [EMBEDDINGS_URL CHAT_URL]

sagemaker-hf serve sentence-transformers/all-MiniLM-L6-v2 --port 8080
sagemaker-hf serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8081
"""

import os
import sys

from openai import OpenAI

urls = sys.argv[1:] or ["http://127.0.0.1:8080", "http://127.0.0.1:8081"]
embedder, writer = (
    OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("SAGEMAKER_HF_API_KEY", "none")) for url in urls
)

vector = embedder.embeddings.create(model="model", input="How do bees make honey?").data[0].embedding
print(len(vector), "dimensions")

question = [{"role": "user", "content": "How do bees make honey?"}]
for chunk in writer.chat.completions.create(
    model="model", messages=question, max_tokens=20, temperature=0, stream=True
):
    print(chunk.choices[0].delta.content, end="", flush=True)
print()
