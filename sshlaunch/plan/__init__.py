"""Pure functions from a request and the facts of each host to every process's place, command and variables."""
