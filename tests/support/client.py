"""A plain paramiko client, for looking at hosts without going through sshlaunch."""

import paramiko


def connect(ssh_config, name, **overrides):
    """A paramiko.SSHClient that is logged in with the settings of an ssh_config."""
    settings = paramiko.SSHConfig.from_path(ssh_config).lookup(name)
    client = paramiko.SSHClient()
    client.load_system_host_keys(settings["userknownhostsfile"])
    options = {"username": settings["user"], "key_filename": settings["identityfile"]} | overrides
    try:
        client.connect(
            settings["hostname"], settings.as_int("port"), allow_agent=False, look_for_keys=False, **options
        )
    except BaseException:
        client.close()
        raise
    return client


def output_of(ssh_config, name, command):
    """The stripped stdout of a shell command on a host."""
    with connect(ssh_config, name) as client:
        channel = client.get_transport().open_session()
        channel.exec_command(command)
        return channel.makefile("rb").read().decode().strip()
