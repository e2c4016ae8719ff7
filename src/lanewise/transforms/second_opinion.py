"""Which exceptions of a batched run may be due to batching, so that the loop should decide."""

import dis
import traceback
from types import TracebackType

from lanewise.core.authorship import is_users, package_of
from lanewise.core.errors import Source, is_users_file
from lanewise.core.torch_private import ends_a_recomputation


def is_in_doubt(error: Exception) -> bool:
    """Not if the user's code or ours has raised it on purpose. Torch and libraries may just not
    know what to do with our stand-ins, and a lane's int may have outgrown its 64 bits."""
    if isinstance(error, Warning) or ends_a_recomputation(error):
        return False
    last = _steps(error)[-1]
    if dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return True
    module = last.tb_frame.f_globals.get("__name__")
    if package_of(module) == "lanewise":
        return isinstance(error, OverflowError | AttributeError)
    return not is_users(module)


def complaint_about(error: Exception) -> tuple[str, Source]:
    lines = [Source(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
    source = next((line for line in lines[::-1] if is_users_file(line.filename)), lines[-1])
    cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
    return f"this line fails only for a batch ({cause}); write it with plain torch ops", source


def _steps(error: Exception) -> list[TracebackType]:
    steps, step = [], error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    return steps
