# sagemaker-hf serve --models examples/rag/models.yaml
embed:
  source: sentence-transformers/all-MiniLM-L6-v2
rerank:
  source: cross-encoder/ms-marco-MiniLM-L6-v2
  task: text-ranking
chat:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
