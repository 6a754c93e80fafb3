"""The environment variables that kvgrove obeys. They are read anew on every use."""

import os
from collections.abc import Callable


def _reader(name: str) -> Callable[[], str]:
    """`os.environ.get` raises and catches for a name that is unset, which takes a microsecond."""
    environ, key = os.environ, os.environ.encodekey(name)
    stored = getattr(environ, "_data", None)
    return lambda: environ.get(name, "") if stored is None or key in stored else ""


backend_choice = _reader("KVGROVE_BACKEND")
_check_indices = _reader("KVGROVE_CHECK_INDICES")
_hopper = _reader("KVGROVE_HOPPER")
_triton_interpret = _reader("TRITON_INTERPRET")


def checking_indices() -> bool:
    """The debug switch that has ops read their indices back from the GPU, and check them."""
    return _check_indices() not in ("0", "")


def hopper_allowed() -> bool:
    """KVGROVE_HOPPER=0 keeps attention to its Triton kernels. It is read once for each GPU."""
    return _hopper() != "0"


def interpreting() -> bool:
    """Whether kernels run in Triton's interpreter. Triton reads this when it is first imported."""
    return _triton_interpret().lower() in ("1", "true", "on", "yes", "y")
