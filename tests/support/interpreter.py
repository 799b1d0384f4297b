"""Spares Triton's interpreter two kinds of work that change no result."""

from dataclasses import replace
from functools import cache


@cache
def speed_up():
    from triton.runtime import interpreter

    # It would compute every int32 sum again in int64, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It would patch all of triton.language at every call of a device function. Once in a launch is enough.
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        key = function.__module__.startswith("triton") and function.__module__
        if key not in scopes:
            scopes[key] = patch(function)
        return scopes[key]

    def launch_anew(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
