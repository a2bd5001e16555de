"""What a run decides and does: its attempts, its restarts, and the work of each command."""
