"""Reports for people and CI services, each rendered from records alone."""
