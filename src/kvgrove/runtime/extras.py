"""The packages that only some features need, and how to get them."""

from importlib.util import find_spec

_EXTRA_OF = {"matplotlib": "plot", "transformers": "models"}


def require(package: str, feature: str) -> None:
    """Refuse `feature`, naming the install command, if `package` is missing. Imports nothing."""
    if find_spec(package) is None:
        extra = _EXTRA_OF.get(package)
        source = f'".[{extra}]", in a clone of kvgrove' if extra else package
        raise ValueError(f"{feature} needs {package}: pip install {source}")
