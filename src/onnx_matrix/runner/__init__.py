"""Running cases: from a plan and its cases to their results and records."""
