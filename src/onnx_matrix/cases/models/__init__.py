"""The user's models. Discovery reads no model: each is opened only when it is run."""
