"""The ASGI application: connections, bodies, replies and routes."""
