"""Every change that we make to another library or to a user's model."""
