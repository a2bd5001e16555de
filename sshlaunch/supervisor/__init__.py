"""One loop that takes a run through its states: connect, check, start, watch, stop."""
