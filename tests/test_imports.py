"""The package's imports, those inside functions and under TYPE_CHECKING included."""

import grimp


def test_no_two_files_import_each_other():
    graph = grimp.build_graph("etude", cache_dir=None)
    imports = {(one, other) for one in graph.modules for other in graph.find_modules_directly_imported_by(one)}
    assert ("etude.envs.toolbox", "etude.envs.mcp_tools") in imports
    assert [(one, other) for one, other in imports if one < other and (other, one) in imports] == []
