"""What a worker process does: read a call, make it, write the reply, until the channel ends."""

from __future__ import annotations

import io
import multiprocessing
import os
import pickle
import runpy
import socket
import sys
import traceback
from collections import deque
from contextlib import suppress
from types import ModuleType
from typing import Any, BinaryIO

from ..._base.raising import note, own_frames_dropped
from .messages import ALTERED, HEADER, Kind, Pieces, dump, framed, unsendable
from .surroundings import flush_streams, surroundings

NAME = "runpool worker"

_importing_late = False  # true while `_Unpickler` imports a script that spawn has left out


def is_importing_script() -> bool:
    """Whether this is a worker, and the script's top level is being run in it."""
    starting = multiprocessing.parent_process() is None
    return _importing_late or (starting and multiprocessing.current_process().name == NAME)


def unimported_script() -> tuple[str, str] | None:
    """The script's name and file if it is a `__main__.py`, which spawn does not import."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec is not None and spec.name.rpartition(".")[2] == "__main__":
        return spec.name, spec.origin
    return None


class _Unpickler(pickle.Unpickler):
    """Imports a `__main__.py` only once a call needs it: few of them have a guard."""

    script: tuple[str, str] | None = None

    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__":
            import_script()
        return super().find_class(module, name)


def import_script() -> None:
    global _importing_late
    if _Unpickler.script is None:
        return
    name, file = _Unpickler.script
    _importing_late = True
    try:
        if name == "__main__":  # of a folder or a zip file
            names = runpy.run_path(os.path.dirname(file), run_name="__mp_main__")
        else:
            names = runpy.run_module(name, run_name="__mp_main__", alter_sys=True)
    except SystemExit as request:  # it is not the job's, and must not end the program
        raise RuntimeError(f"{file} exited as a worker imported it: {request}") from None
    finally:
        _importing_late = False
    sys.modules["__main__"] = sys.modules["__mp_main__"] = script = ModuleType("__mp_main__")
    vars(script).update(names)
    _Unpickler.script = None


def serve(end: socket.socket | int, script: tuple[str, str] | None) -> None:
    _Unpickler.script = script
    if isinstance(sys.stdout, io.TextIOWrapper):
        with suppress(ValueError, OSError):
            sys.stdout.reconfigure(line_buffering=True)  # or a killed job's output would be lost
    channel = socket.socket(fileno=end) if isinstance(end, int) else end
    channel.setblocking(True)
    with suppress(ConnectionError), channel, channel.makefile("rb") as incoming:
        server = _Server(channel, incoming)
        while len(header := incoming.read(HEADER.size)) == HEADER.size:
            server.answer(*HEADER.unpack(header))


class _Server:
    def __init__(self, channel: socket.socket, incoming: BinaryIO) -> None:
        self._channel, self._incoming = channel, incoming
        self._pid = os.getpid()
        self._surroundings: object = None  # as they were when the first call had been loaded

    def answer(self, kind: int, size: int) -> None:
        try:
            fn, args, kwargs = self._load(size)
            if kind == Kind.FIRST_CALL:
                self._surroundings = self._surroundings or surroundings()
                self._send(Kind.LOADED, deque())
            kind, reply = Kind.RETURNED, _pickled_result(fn(*args, **kwargs))
        except BaseException as error:
            kind, reply = Kind.RAISED, _pickled_error(error)
        flush_streams()
        if os.getpid() != self._pid:  # the job has forked, and its child has come back here too
            os._exit(kind == Kind.RAISED)
        altered = self._surroundings not in (None, surroundings())
        self._send(kind + ALTERED if altered else kind, reply)

    def _load(self, size: int) -> Any:
        if len(call := self._incoming.read(size)) < size:
            os._exit(1)  # the program died as it was sending
        try:
            return _Unpickler(io.BytesIO(call)).load()
        except (AttributeError, ImportError) as error:
            note(
                error,
                "the worker process could not load the function or an argument. Define them at "
                "the top level of a module or script, and not under 'if __name__ == \"__main__\":'",
            )
            raise

    def _send(self, kind: int, pieces: Pieces) -> None:
        for piece in framed(kind, pieces):
            self._channel.sendall(piece)


def _pickled_result(value: object) -> Pieces:
    try:
        return dump(value)
    except Exception as error:
        raise unsendable("the result", error, "return plain data") from None


def _pickled_error(error: BaseException) -> Pieces:
    """The error is pickled apart from its description, which arrives even if it does not."""
    pickled, summary = None, type(error).__name__
    text = summary
    with suppress(Exception):
        pickled = b"".join(dump(error))
    with suppress(Exception):
        summary = repr(error)
    with suppress(Exception):
        text = "".join(traceback.format_exception(own_frames_dropped(error))).rstrip()
    return dump((pickled, summary, text))
