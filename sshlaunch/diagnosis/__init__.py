"""Pure functions that say why a run failed: the culprit, its traceback, its stack and a hint."""
