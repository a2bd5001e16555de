"""One attempt across all nodes. `state`, `step` and `verdict` decide, and only `driver` touches the world."""
