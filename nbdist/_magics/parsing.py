"""Declares magics whose options are parsed for them, and whose bad input is a one-line error."""

from __future__ import annotations

import argparse
import functools
import itertools
import shlex
from collections.abc import Callable
from typing import Any

from IPython.core import magic_arguments
from IPython.core.error import UsageError

from nbdist._errors import OptionError

Magic = Callable[..., Any]
Decorator = Callable[[Magic], Magic]


def option(*names: str, **settings: Any) -> Decorator:
    decorator: Decorator = magic_arguments.argument(*names, **settings)
    return decorator


def parsed(*options: Decorator) -> Decorator:
    """The method gets the parsed options in place of the line, and `?` lists them."""

    def decorate(method: Magic) -> Magic:
        described = method
        declarations: list[Decorator] = [*reversed(options), magic_arguments.magic_arguments()]
        for declare in declarations:
            described = declare(described)
        parser: argparse.ArgumentParser = vars(described)["parser"]

        @plain_errors
        @functools.wraps(described)
        def magic(self: object, line: str = "", *cell: str) -> Any:
            return method(self, parser.parse_args(_words(line, parser)), *cell)

        return magic

    return decorate


def plain_errors(method: Magic) -> Magic:
    @functools.wraps(method)
    def magic(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except OptionError as error:
            raise UsageError(str(error)) from None

    return magic


def _words(line: str, parser: argparse.ArgumentParser) -> list[str]:
    """As a shell reads them, up to a comment. IPython's own splitting keeps the quotes."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        written = list(itertools.takewhile(lambda word: not word.startswith("#"), lexer))
    except ValueError as error:
        raise OptionError(f"cannot read the options of {parser.prog}: {str(error).lower()}") from None
    words: list[str] = []
    for word in written:
        # argparse would read the value in `--slurm "-n 2"` as an option of ours.
        foreign = " " in word or (
            words[-1:] == ["--slurm"] and word.partition("=")[0] not in parser._option_string_actions
        )
        if word.startswith("-") and foreign and words and words[-1].startswith("--") and "=" not in words[-1]:
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words
