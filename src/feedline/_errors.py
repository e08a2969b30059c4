"""Adding context to users' exceptions without changing their type."""

import sys
from contextlib import suppress


class _Verbatim(str):
    """KeyError prints the repr of its argument, which would escape line breaks."""

    def __repr__(self) -> str:
        return str(self)


class Note(Exception):
    """The notes of the exception that it is the cause of."""


def annotate(error: BaseException, text: str) -> None:
    """Append a line to an exception's message, or as a note if its class builds the message."""
    args = error.args
    # A user's __str__ may fail on arguments that it does not expect.
    with suppress(Exception):
        if isinstance(error, OSError) and error.strerror:
            error.strerror += f"\n{text}"
        elif isinstance(error, UnicodeDecodeError | UnicodeEncodeError):
            error.reason += f"\n{text}"
        elif isinstance(error, ImportError | SyntaxError) and error.msg:
            error.msg += f"\n{text}"
        else:
            error.args = (_Verbatim(f"{error}\n{text}".lstrip()),)
        if text in str(error):
            return
    error.args = args
    vars(error).setdefault("__notes__", []).append(text)
    show_notes(error)


def show_notes(error: BaseException) -> None:
    """Python 3.10 prints no notes, but it prints an exception's cause."""
    if sys.version_info < (3, 11) and (notes := vars(error).get("__notes__")):
        if not isinstance(note := error.__cause__, Note):
            note = Note()
            note.__cause__, error.__cause__ = error.__cause__ or error.__context__, note
        note.args = ("\n".join(notes),)
