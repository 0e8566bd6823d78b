"""No file imports, however indirectly, one that imports it. Imports in functions and for types count too."""

import graphlib

import grimp

# Rules for rebinding call each other by their nature.
EXEMPT = "asyncflow.frontend.rebinding"


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("asyncflow", cache_dir=None)
    graph.squash_module(EXEMPT)
    imports = {name: graph.find_modules_directly_imported_by(name) - {name} for name in graph.modules}
    assert "asyncflow.loops.views" in imports["asyncflow.loops.nodes"]
    graphlib.TopologicalSorter(imports).prepare()  # Its error names the circle.
