"""A rank of `launch_fn`: it loads the call that lies beside this file, and leaves the outcome there."""

import io
import linecache
import os
import pickle
import sys
import traceback
import types
from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))


def dumps(value: object) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            # The launching machine may have no GPU to put a tensor on.
            torch: Any = sys.modules.get("torch")
            if torch is not None and isinstance(obj, torch.Tensor) and obj.device.type not in ("cpu", "meta"):
                moved = obj.detach().cpu()
                moved = (
                    torch.nn.Parameter(moved, obj.requires_grad)
                    if isinstance(obj, torch.nn.Parameter)
                    else moved
                )
                return moved.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return super().reducer_override(obj)

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


def leave(kind: str, data: bytes) -> None:
    path = os.path.join(HERE, "{}-{TORCHELASTIC_RESTART_COUNT}-{RANK}".format(kind, **os.environ))
    with open(path + ".part", "wb") as file:
        file.write(data)
    os.replace(path + ".part", path)


def adopt_main(function: object) -> None:
    """Plain pickle, as in torch.save or a Pool, looks for the caller's classes and functions in `__main__`."""
    names = getattr(function, "__globals__", {})
    if names.get("__name__") == "__main__":
        sys.modules["sshlaunch_rank"] = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")
        vars(sys.modules["__main__"]).update(
            {name: value for name, value in names.items() if name[:2] != "__"}
        )


def main() -> None:
    try:
        # The supervisor's own cloudpickle, whose helpers the call refers to.
        sys.path[0] = os.path.join(HERE, "cloudpickle.zip")
        __import__("cloudpickle")
        with open(os.path.join(HERE, "call"), "rb") as file:
            folders, sources = pickle.load(file)
            sys.path[:1] = [os.path.abspath(folder) for folder in folders]
            linecache.cache.update({name: (0, None, lines, name) for name, lines in sources.items()})
            function, args, kwargs = pickle.load(file)
        adopt_main(function)
        leave("value", dumps(function(*args, **kwargs)))
    except BaseException as error:
        try:
            pickled = dumps(error)
        except Exception:
            pickled = b""
        # Without this frame, and by the module that knows the sources above.
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next))  # type: ignore[union-attr]
        leave("error", pickle.dumps((pickled, text)))
        if isinstance(error, (SystemExit, KeyboardInterrupt)):
            raise
        sys.exit(text.rstrip())


if __name__ == "__main__":
    main()
