"""`layers`: the errors of a model's intermediate tensors, in a backend and in a changed copy."""
