"""Copying files to and from the hosts: `--sync` and `pull`."""
