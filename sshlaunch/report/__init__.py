"""What becomes of the supervisor's events: the console, the run folder, and the report on a failure."""
