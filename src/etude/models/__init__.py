"""A policy: loading it, prompting it, and running it on sequences that share prefixes."""
