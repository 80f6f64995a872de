"""Put an engine inside a transformers model, so that whoever calls the model gets it."""
