"""Installed as `sitecustomize` in each Python rank, to tell the agent where the rank is when asked.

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
        # Signals must keep going to the script's own threads, or they would not interrupt its sleeps.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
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
            b'{"type":"hook","local_rank":%d,"pid":%d}\n' % (int(os.environ["LOCAL_RANK"]), os.getpid())
        )
    except (OSError, KeyError, ValueError):
        agent.close()
        return
    fd = agent.detach()
    # For a rank that holds the GIL, where the thread cannot run. Dumping all threads can crash the process.
    faulthandler.register(_signal.SIGURG, fd, all_threads=False)
    _thread.start_new_thread(answer, ())


if __name__ == "sitecustomize":
    _folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != _folder]
    _rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != _folder]
    if _rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(_rest)
    install(os.path.dirname(_folder))
    del sys.modules["sitecustomize"]
    # Where there is none this raises, and `site` takes that as it always does.
    __import__("sitecustomize")
