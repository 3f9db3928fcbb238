"""The papers' tasks, at sizes that SmolLM2-135M learns in minutes of one core."""
