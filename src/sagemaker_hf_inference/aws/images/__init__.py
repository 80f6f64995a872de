"""The container's image: what goes into it, and building it in the user's account."""
