"""What a record shows that a backend supports, and what the backend lacks."""
