"""The parts of an export: its chat template, generation settings and card, its GGUF file, and its check."""
