"""The supervisor's side of the agents: a connection, one agent, and all agents of a run."""
