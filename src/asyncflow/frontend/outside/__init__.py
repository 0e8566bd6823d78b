"""What a traced function takes from outside its arguments, and whether that still stands.

A trace is right only while the globals, attributes and items that it read keep their values. `reads` lists
them, and `checker` compiles the list into the test that each call makes. `watch` sees what the stand-ins of
`rebinding` can't: files, the environment, and code that runs unrebound, such as a package's, for
`library_globals`. `unknown` finds out whether something that can't be guarded, such as a clock, reaches a
result.
"""
