"""What to do about the failures that people meet most, where the evidence is clear."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable
from dataclasses import dataclass

from ..runs.events import RankExited

# What torch's C++ side logs as a process with a live group exits. It follows the traceback, and adds nothing.
EXIT_NOISE = re.compile(r"\[?W\d{3,4} .*(destroy_process_group|ProcessGroup|socket\.cpp)")


@dataclass(frozen=True)
class Hint:
    """`advice` may name {python}, {shm} and the pattern's groups. `when` is a further condition."""

    pattern: str
    advice: str
    when: Callable[[RankExited], bool] = lambda _: True


def _small_shm(ended: RankExited) -> bool:
    return ended.shm is not None and (ended.shm[0] < 1 << 30 or ended.shm[1] < 64 << 20)


_SHM = (
    "/dev/shm has only {shm}. Enlarge it (docker: --shm-size or --ipc=host), or use fewer DataLoader workers"
)

# The first that fits is shown.
FAILURES = (
    Hint(
        "",
        "the kernel killed it for lack of memory (RAM, not GPU). Use fewer DataLoader workers, or load less",
        lambda ended: ended.returncode == -signal.SIGKILL and ended.oom_killed and not ended.signalled,
    ),
    Hint(
        r"DataLoader worker .* is killed by signal: Killed",
        "the kernel killed a DataLoader worker for lack of memory. Use fewer workers, or a lower prefetch_factor",
        lambda ended: ended.oom_killed,
    ),
    Hint("", _SHM, lambda ended: ended.returncode == -signal.SIGBUS and _small_shm(ended)),
    Hint(
        r"Bus error|insufficient shared memory|unable to (write|allocate).*(torch_|shm)|/dev/shm/nccl",
        _SHM,
        _small_shm,
    ),
    Hint(
        r"CUDA out of memory|CUDA error: out of memory|torch\.(cuda\.)?OutOfMemoryError",
        "the GPU is full. Lower the batch size, or see who else is using it with `sshlaunch check`",
    ),
    Hint(
        r"(ModuleNotFoundError|python[\d.]*): No module named '?(?P<module>[\w.]+).*\s*\Z",
        "{python} has no module {module}. Install it there, or choose another interpreter with --python or --setup",
    ),
    Hint(
        r"unrecognized arguments:.*--local[-_]rank",
        "the script does not take that local rank argument. Change it, or drop it, with --local-rank-arg",
    ),
    Hint(
        r"unrecognized arguments:.* "
        r"(?P<flag>-H|--hostfile|--hosts|--hparams|--n(um[-_])?nodes|--nproc[-_]per[-_]node)(?![\w-])",
        "{flag} went to the script. sshlaunch's own options go before the script's name",
    ),
    Hint(
        r'File ".*\.(ba)?sh", line \d+\n(.*\n){0,2}(Syntax|Indentation|Name)Error',
        "Python was given a shell script. Add --no-python",
    ),
    Hint(
        r"(arguments are required:|Missing option).*--local_rank",
        "the script wants its local rank as an argument. Add --local-rank-arg underscore",
    ),
    Hint(
        r"(arguments are required:|Missing option).*--local-rank",
        "the script wants its local rank as an argument. Add --local-rank-arg dash",
    ),
    Hint(
        r"(unrecognized arguments:|unexpected extra arguments? \(?).*\b(True|False)\b",
        "the script takes its booleans as bare switches. Add --hparams-style switch",
    ),
    Hint(
        r"You set `(devices|num_nodes)=\d+` in Lightning|`devices \* num_nodes` *.* does not match the world size"
        r"|`devices=\d+` and `num_nodes=\d+` in Lightning",
        'Lightning must be told the layout: Trainer(num_nodes=int(os.environ["NUM_NODES"]), '
        'devices=int(os.environ["GPUS_PER_NODE"]))',
    ),
    Hint(
        r"Duplicate GPU detected",
        'two ranks chose one GPU. Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) first',
    ),
    Hint(
        r"invalid device ordinal",
        "a rank chose a GPU that its host lacks. Choose by LOCAL_RANK, not RANK, and check slots=",
    ),
    Hint(
        r"no socket interface found|Unable to find address for: ",
        "the network interface that was named is not on this host. Give each host its own with interface=",
    ),
    Hint(
        r"NCCL WARN.*(NET/IB|ibv_)|ibv_\w+ failed|Got completion .*with (error|status)",
        "InfiniBand failed. See memlock in `sshlaunch check`; --nccl-preset tcp shows whether sockets work",
    ),
    Hint(
        r"(NCCL WARN|ncclSystemError|ncclRemoteError)[\s\S]{0,600}?"
        r"(No route to host|Connection (refused|timed out)|Network is unreachable|connection abort)",
        "NCCL could not connect between hosts. Name the network with --interface; --nccl-info shows what it chose",
    ),
    Hint(
        r"Watchdog caught collective operation timeout",
        "some rank never joined a collective. --hang-timeout shows where each rank is",
    ),
    Hint(r"nccl(System|Internal|Unhandled\w*)Error", "run again with --nccl-info to see NCCL's own reason"),
)

# Matched against the files in a hung job's stacks.
HANGS = (
    Hint(
        r"file_baton\.py",
        "a rank waits for a lock under ~/.cache/torch_extensions. If no other rank is compiling, "
        "a build that was stopped left it: delete the file named `lock` there",
    ),
)


def for_failure(ended: RankExited, python: str) -> str | None:
    # NCCL writes its warnings to standard output. What is far from the end may have been survived.
    lines = [*ended.out.splitlines()[-20:], *ended.err.splitlines()[-60:]]
    lines = [line for line in lines if not EXIT_NOISE.search(line[:500])]
    evidence = "\n".join(line[:500] for line in lines)
    shm = "" if ended.shm is None else f"{ended.shm[1] >> 20} of {ended.shm[0] >> 20} MiB free"
    for hint in FAILURES:
        match = re.search(hint.pattern, evidence)
        if match and hint.when(ended):
            return hint.advice.format(python=python, shm=shm, **match.groupdict())
    return None


def for_hang(files: str) -> str | None:
    return next((hint.advice for hint in HANGS if re.search(hint.pattern, files)), None)
