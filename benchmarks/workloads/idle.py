"""A rank that says nothing until SIGINT, and then obeys at once."""

import os
import signal

rank = f"rank={os.environ['RANK']} host={os.uname().nodename}"
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
os.write(1, f"ready {rank} pid={os.getpid()}\n".encode())
signal.sigwait([signal.SIGINT])
os.write(1, f"stopped {rank}\n".encode())
