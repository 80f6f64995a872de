"""The models that a server holds: their queues, and the deployments that answer them."""
