"""Collects the programs. Each comes with a maker of its arguments, and a size at which it is timed."""

PROGRAMS = {}


def program(arguments, size):
    def register(function):
        PROGRAMS[function.__name__] = function, arguments, size
        return function

    return register
