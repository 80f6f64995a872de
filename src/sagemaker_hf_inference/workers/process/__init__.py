"""What runs inside a worker's process, on either server."""
