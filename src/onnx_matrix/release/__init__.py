"""The `qualify` command: collects records, applies the release gate, and writes the verdict."""
