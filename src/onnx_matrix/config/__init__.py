"""User configuration: the project, its TOML files and the command-line options."""
