"""The packages that only some features need, and how to get them."""

from importlib.util import find_spec

_EXTRA_OF = {
    "fla": "hybrid",
    "llguidance": "structured",
    "lm_eval": "eval",
    "matplotlib": "plot",
    "trl": "trl",
    **dict.fromkeys(("PIL", "peft", "pyarrow", "transformers"), "models"),
}


def install_command(package: str) -> str:
    if extra := _EXTRA_OF.get(package):
        return f'pip install ".[{extra}]", in a clone of kvgrove'
    return f"pip install {package}"


def require(package: str, feature: str) -> None:
    """Refuse `feature`, naming the install command, if `package` is missing. Imports nothing."""
    if find_spec(package) is None:
        raise ValueError(f"{feature} needs {package}: {install_command(package)}")
