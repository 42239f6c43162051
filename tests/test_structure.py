"""The rules for the source that import-linter cannot state."""

import ast
from collections import Counter
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).parents[1]
TREES = {
    path: ast.parse(path.read_text())
    for folder in ("yafsdp_compile", "passes")
    for path in (ROOT / folder).rglob("*.py")
    if path.parent.resolve() == path.parent
}
# A subclass of `nn.Module` has to override these under torch's names.
OVERRIDES = {"_apply", "_load_from_state_dict"}
# They lead to frames, bytecode, counts of references and the heap.
INTROSPECTION = {
    *("_getframe", "_current_frames", "currentframe", "inspect.stack", "f_back", "f_code", "f_globals", "f_locals"),
    *("dis", "opcode", "co_code", "f_lasti"),
    *("getrefcount", "_use_count", "_storage_Use_Count"),
    *("gc.get_objects", "get_referrers", "get_referents"),
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_uses(tree):
    """Operators are named in graphs as torch names them, so those under `torch.ops` do not count."""
    members = {*dir(nn.Module()), *dir(torch.Tensor), "_schema", "_local_tensor", "_spec", "_orig_mod"} - OVERRIDES
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom | ast.Import):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
            yield from (".".join(path) for path in paths if path[0] == "torch" and any(map(is_private, path)))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            text = ast.unparse(node)
            is_torchs = text.startswith(("torch.", "dist.", "nn.")) or node.attr in members
            if is_torchs and not text.startswith(("torch.ops.", "aten.", "self.")):
                yield text


def test_private_names_of_torch_are_in_one_folder():
    found = {path.name: [*private_uses(tree)] for path, tree in TREES.items() if "_torch" not in path.parts}
    assert not {name: uses for name, uses in found.items() if uses}
    assert [*private_uses(ast.parse("import torch._dynamo; torch._C; x._version"))] == [
        "torch._dynamo",
        "torch._C",
        "x._version",
    ]


def introspection(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom | ast.Import):
            module = getattr(node, "module", None)
            yield from (name for alias in node.names for name in (module, alias.name, f"{module}.{alias.name}"))
        elif isinstance(node, ast.Attribute):
            yield from (node.attr, f"{getattr(node.value, 'id', '')}.{node.attr}")


def test_frames_bytecode_reference_counts_and_the_heap_are_read_in_one_folder():
    outside = {str(path.relative_to(ROOT)): tree for path, tree in TREES.items() if "_torch" not in path.parts}
    found = {name: INTROSPECTION.intersection(introspection(tree)) for name, tree in outside.items()}
    assert not {name: uses for name, uses in found.items() if uses}
    sample = "import dis; from gc import get_objects; inspect.stack(); torch.stack(x); sys.getrefcount(x)"
    expected = {"dis", "gc.get_objects", "inspect.stack", "getrefcount"}
    assert INTROSPECTION.intersection(introspection(ast.parse(sample))) == expected


def test_no_two_classes_share_a_name():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1 and not is_private(name)]
