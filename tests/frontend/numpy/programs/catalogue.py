"""Collects the programs, each with a maker of its arguments from a generator and a size."""

PROGRAMS = {}


def program(arguments):
    def register(function):
        PROGRAMS[function.__name__] = function, arguments
        return function

    return register
