"""Installed as `sitecustomize`: in each Python rank, to tell the agent where the rank is when asked, and in
the torchrun of each node but the first, to wait for the store.

It removes every trace of itself before the script starts, and then runs the real `sitecustomize`, if any.
"""

import os
import sys


def install(scratch: str) -> None:
    # The C modules, because their Python wrappers would be imported before the script could shadow them.
    import _signal
    import _socket
    import _thread
    import faulthandler

    def answer() -> None:
        starting.release()
        try:
            while os.read(fd, 1):
                frame = sys._current_frames().get(main_thread)
                lines = ["Stack (most recent call first):\n"]  # as faulthandler writes it
                while frame is not None:
                    code = frame.f_code
                    lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n')
                    frame = frame.f_back
                os.write(fd, "".join([*lines, "\0"]).encode("utf-8", "replace"))
        except OSError:
            pass

    main_thread = _thread.get_ident()
    agent = _socket.socket(_socket.AF_UNIX)
    try:
        agent.connect(os.path.join(scratch, "socket"))
        agent.sendall(
            b'{"type":"HookCall","local_rank":%d,"pid":%d}\n' % (int(os.environ["LOCAL_RANK"]), os.getpid())
        )
    except (OSError, KeyError, ValueError):
        agent.close()
        return
    fd = agent.detach()
    # For a rank that holds the GIL, where the thread cannot run. Dumping all threads can crash the process.
    faulthandler.register(_signal.SIGURG, fd, all_threads=False)
    # Signals must go to the script's own threads, or they would not interrupt its sleeps. Nor would one that
    # came as the script, about to sleep, handed the GIL to a thread that is still starting.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    starting = _thread.allocate_lock()
    try:
        starting.acquire()
        _thread.start_new_thread(answer, ())
        starting.acquire()
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


class AwaitStore:
    """torchrun imports one module just before it calls the store. This holds that import until the store listens.

    Refused once, torch would wait half a second, and then ever longer, up to a minute.
    """

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch.distributed.elastic.rendezvous.static_tcp_rendezvous":
            await_port(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), 120)


def await_port(host: str, port: int, seconds: float) -> None:
    """After `seconds`, the waiting and the complaining are left to torch."""
    import socket
    import time

    began = time.monotonic()
    while time.monotonic() - began < seconds:
        try:
            socket.create_connection((host, port), 1).close()
            return
        except OSError:
            time.sleep(0.02 + (time.monotonic() - began) / 100)


if __name__ == "sitecustomize":
    _folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != _folder]
    _rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != _folder]
    if _rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(_rest)
    if os.environ.pop("SSHLAUNCH_AWAIT_STORE", None):
        sys.meta_path.insert(0, AwaitStore())
    else:
        install(os.path.dirname(_folder))
    del sys.modules["sitecustomize"]
    # Where there is none this raises, and `site` takes that as it always does.
    __import__("sitecustomize")
