"""Tasks that read or make images, sound and video."""
