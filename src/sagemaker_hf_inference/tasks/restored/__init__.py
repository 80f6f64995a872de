"""The pipelines that transformers 5 dropped, with the answers of 4.57."""
