"""The console: what a run shows, as it happens or from its logs."""
