"""Declares magics whose options are parsed for them, and whose bad input is a one-line error."""

from __future__ import annotations

import argparse
import functools
import itertools
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from IPython.core import magic_arguments
from IPython.core.error import UsageError

from nbdist._errors import OptionError

Magic = Callable[..., Any]
Decorator = Callable[[Magic], Magic]


def option(*names: str, **settings: Any) -> Decorator:
    decorator: Decorator = magic_arguments.argument(*names, **settings)
    return decorator


def documented(*options: Decorator) -> Decorator:
    """`?` lists these options. A magic that takes Python code uses this alone, and reads its line by itself."""

    def decorate(method: Magic) -> Magic:
        declarations: list[Decorator] = [*reversed(options), magic_arguments.magic_arguments()]
        for declare in declarations:
            method = declare(method)
        return method

    return decorate


def parsed(*options: Decorator, with_command: bool = False) -> Decorator:
    """The method gets the parsed options in place of the line, and `?` lists them.

    `with_command` leaves the first word that is no option, and all after it, unparsed in `command`.
    """

    def decorate(method: Magic) -> Magic:
        described = documented(*options)(method)
        parser: argparse.ArgumentParser = vars(described)["parser"]

        @plain_errors
        @functools.wraps(described)
        def magic(self: object, line: str = "", *cell: str) -> Any:
            words, command = split_command(_split(line, parser), parser) if with_command else (_split(line, parser), [])
            arguments = parser.parse_args(join_foreign_values(words, parser))
            if with_command:
                arguments.command = command
            return method(self, arguments, *cell)

        return magic

    return decorate


def plain_errors(method: Magic) -> Magic:
    @functools.wraps(method)
    def magic(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except OptionError as error:
            raise UsageError(str(error)) from None
        except KeyboardInterrupt as error:
            if type(error) is KeyboardInterrupt:  # IPython would show the frames of nbdist in which it landed
                line = f"\x1b[31mKeyboardInterrupt\x1b[0m: you stopped %{method.__name__}."
                vars(error)["_render_traceback_"] = lambda: [line]
            raise

    return magic


def split_command(words: Sequence[str], parser: argparse.ArgumentParser) -> tuple[list[str], list[str]]:
    """Our options, and a script with its own. argparse would take the script's `--s` for an abbreviation of ours."""
    known = parser._option_string_actions
    index = 0
    while index < len(words) and (word := words[index]).startswith("-"):
        index += 1
        if word == "--":
            return list(words[: index - 1]), list(words[index:])
        action = known.get(word) or next((known[name] for name in known if word[2:] and name.startswith(word)), None)
        following = words[index] if index < len(words) else ""
        if action and action.nargs == "?":  # only --slurm, whose value begins with an option of salloc's
            index += following.startswith("-") and (" " in following or following.partition("=")[0] not in known)
        elif action:
            index += action.nargs != 0
    return list(words[:index]), list(words[index:])


def split_options(line: str, parser: argparse.ArgumentParser) -> list[str]:
    return join_foreign_values(_split(line, parser), parser)


def _split(line: str, parser: argparse.ArgumentParser) -> list[str]:
    """Split the line as a shell does, up to a comment. IPython's own splitting keeps the quotes."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        return list(itertools.takewhile(lambda word: not word.startswith("#"), lexer))
    except ValueError as error:
        raise OptionError(f"cannot read the options of {parser.prog}: {str(error).lower()}") from None


def join_foreign_values(written: Sequence[str], parser: argparse.ArgumentParser) -> list[str]:
    words: list[str] = []
    for word in written:
        # argparse would read the value in `--slurm "-n 2"` as an option of ours.
        foreign = " " in word or (
            words[-1:] in (["--slurm"], ["--srun"]) and word.partition("=")[0] not in parser._option_string_actions
        )
        if word.startswith("-") and foreign and words and words[-1].startswith("--") and "=" not in words[-1]:
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words
