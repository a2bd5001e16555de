"""From a spec, a pool and the facts of each host to every process's command and environment."""
