"""Options that take several numbers: `--tp-size 1 2 4`, `--tp-size 1,2,4`, or the flag repeated."""

from typing import Any

from typer.core import TyperCommand


class ListCommand(TyperCommand):
    """A command with no positional arguments, whose list options take all that follows them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {flag for option in self.params if option.multiple for flag in option.opts}
        spread: list[str] = []
        flag = None
        for word in args:
            if word.startswith("--"):
                name, _, value = word.partition("=")
                flag = name if name in lists else None
                if flag is None or not value:
                    spread.append(word)
                    continue
                word = value
            if flag is None:
                spread.append(word)
                continue
            for value in word.split(","):
                spread += [value] if spread[-1:] == [flag] else [flag, value]
        return super().parse_args(ctx, spread)
