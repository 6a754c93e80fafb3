"""Options that take several numbers: `--capacity 10 20`, as well as the option repeated."""

import re
from typing import Any

from typer.core import TyperCommand


class NumberListCommand(TyperCommand):
    """The parser gives an option one value, so write the option again before each further one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {name for param in self.params if param.multiple for name in param.opts}
        spelled: list[str] = []
        option = None
        for arg in args:
            if not re.fullmatch(r"-?\d[\d_,.]*", arg):
                option = name if (name := arg.partition("=")[0]) in lists else None
            elif option and spelled[-1] != option:
                spelled.append(option)
            spelled.append(arg)
        return super().parse_args(ctx, spelled)
