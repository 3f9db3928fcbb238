"""Many episodes at once, of each kind of task, and the bundled tasks."""
