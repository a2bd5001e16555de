"""One byte stream to the agent on one host: by Fabric, by the system's ssh, or to a local process."""
