"""The environment variables that kvgrove obeys. They are read anew on every use."""

from kvgrove.runtime.internals import variable_reader

backend_choice = variable_reader("KVGROVE_BACKEND")
_check_indices = variable_reader("KVGROVE_CHECK_INDICES")
_hopper = variable_reader("KVGROVE_HOPPER")
_triton_interpret = variable_reader("TRITON_INTERPRET")


def checking_indices() -> bool:
    """The debug switch that has ops read their indices back from the GPU, and check them."""
    return _check_indices() not in ("0", "")


def hopper_allowed() -> bool:
    """KVGROVE_HOPPER=0 keeps attention to its Triton kernels. It is read once for each GPU."""
    return _hopper() != "0"


def interpreting() -> bool:
    """Whether kernels run in Triton's interpreter. Triton reads this when it is first imported."""
    return _triton_interpret().lower() in ("1", "true", "on", "yes", "y")
