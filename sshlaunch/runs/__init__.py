"""A run as data: its events, its result, its folder and its control socket."""
