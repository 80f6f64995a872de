"""The libraries that run a model, each behind the `Engine` interface."""
