"""The one exception that means "the input is wrong", as opposed to "the program is wrong"."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting or a file cannot be used. The command line prints it and exits with status 2."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest ones as the fix."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f" Choose from: {', '.join(choices)}." if len(choices) <= 20 else ""
    return InputError(f"Unknown {kind} {name!r}.{hint}{listing}")
