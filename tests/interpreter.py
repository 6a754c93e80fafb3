"""Spares Triton's interpreter the work that changes no result.

For each operation of a kernel, Triton's front end works out types and shapes, and then makes a few
calls to a builder, which in the interpreter does the arithmetic. The front end takes most of the
time. It is a compiler's, so the calls that it makes depend on no tensor's values: they are noted
the first time that an operation meets given types and constants, and replayed from then on.
"""

from copy import copy
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, TritonSemantic, interpreter_builder


def speed_up():
    interpreter._patch_attr = lambda owner, name, operation, _, scope: scope.set_attr(
        owner, name, replayed(operation)
    )

    # It patches its language anew for every call within a kernel. Once a module is enough.
    patch, patched = interpreter._patch_lang, set()

    def patch_for_good(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_for_good

    # It tests every integer operation for overflow, and discards the answer.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    # It builds its table of dtypes for every lookup.
    numpy_dtype = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: numpy_dtype(
        tl.uint64 if kind.scalar.is_ptr() else kind.scalar
    )


def replayed(operation):
    """One of Triton's built-in operations, which meets the front end once for each signature."""
    tapes = {}

    def run(*args, _semantic=None, **kwargs):
        if _semantic is not None:  # one operation is using another
            return operation(*args, **kwargs, _semantic=_semantic)
        signature, handles = [*kwargs], []
        for value in (*args, *kwargs.values()):
            if type(value) is tl.tensor:
                signature.append((value.type.name,))
                handles.append(value.handle)
            else:
                signature.append(repr(value))
        if tape := tapes.get(key := tuple(signature)):
            return tape.replay(handles)
        tape = Tape()
        args = [tape.take(value) for value in args]
        kwargs = {name: tape.take(value) for name, value in kwargs.items()}
        result = operation(*args, **kwargs, _semantic=TritonSemantic(tape))
        if tape.finish(result):
            tapes[key] = tape
        return result

    return run


class Tape:
    """Stands in for the builder, and notes each call whose result may be another next time."""

    def __init__(self):
        self.variables, self.constants, self.calls = [], [], []
        self.complete = True  # until a handle turns up that came from no call and no argument

    def take(self, argument):
        """A tensor gets a handle of its own, since `x + x` has the signature of `x + y`."""
        if type(argument) is tl.tensor:
            argument = tl.tensor(copy(argument.handle), argument.type)
            self.variables.append(argument.handle)
        return argument

    def __getattr__(self, name):
        method = getattr(interpreter_builder, name)
        if not callable(method):
            return method

        def call(*args):
            result = method(*args)
            inputs = [(at, i) for at, arg in enumerate(args) if (i := self.find(arg)) is not None]
            if inputs or "program" in name:
                fixed = [None if at in dict(inputs) else arg for at, arg in enumerate(args)]
                self.calls.append((method, fixed, inputs))
                self.variables.append(result)
            else:
                self.constants.append(result)
            return result

        return call

    def find(self, value):
        """Its index among the variables, or None for a constant."""
        if isinstance(value, TensorHandle):
            for index, variable in enumerate(self.variables):
                if variable is value:
                    return index
            self.complete &= any(constant is value for constant in self.constants)
        self.complete &= not isinstance(value, list) or TensorHandle not in map(type, value)
        return None

    def finish(self, result):
        """Whether `result` can be made again from the calls alone."""
        if type(result) is not tl.tensor:
            return False
        self.output = self.find(result.handle)
        self.fields = vars(result) | ({} if self.output is None else {"handle": None})
        self.variables = self.constants = None
        return self.complete

    def replay(self, variables):
        for method, args, inputs in self.calls:
            args = args.copy()
            for at, index in inputs:
                args[at] = variables[index]
            variables.append(method(*args))
        result = object.__new__(tl.tensor)
        result.__dict__ = self.fields.copy()
        if self.output is not None:
            result.handle = variables[self.output]
        return result
