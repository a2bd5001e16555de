"""From options and the user's files to one `Request`, before any host is contacted."""
