"""One thought a line, and folders that can be read at a glance. CONTRIBUTING.md gives the rules."""

import ast

import pytest
import support

PACKAGE = support.ROOT / "carla_rl"
MAX_KERNEL_ARGUMENTS = 8
MAX_FILES = 16


def _is_swap(node):
    return sorted(map(ast.unparse, node.targets[0].elts)) == sorted(map(ast.unparse, node.value.elts))


def _is_condition(node):
    is_bool_call = isinstance(node, ast.Call) and ast.unparse(node.func) == "bool"
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    return is_bool_call or is_negation or isinstance(node, (ast.Compare, ast.BoolOp))


def _is_sequence(node):
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_text or isinstance(node, (ast.List, ast.Tuple, ast.JoinedStr))


def _is_kernel(node):
    return isinstance(node, ast.FunctionDef) and {"kernel", "inner"} & set(map(ast.unparse, node.decorator_list))


def crowding(source):
    """The line and the fault of each crowded statement."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple):
            if isinstance(node.value, ast.Tuple) and not _is_swap(node):
                yield node.lineno, "parallel assignment"
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            if _is_sequence(node.left) and _is_condition(node.right):
                yield node.lineno, "sequence times a condition"
        elif _is_kernel(node) and len(node.args.args) > MAX_KERNEL_ARGUMENTS:
            yield node.lineno, "kernel with too many arguments"


@pytest.mark.parametrize(
    ("source", "faults"),
    [
        ("a, b = 1, []", ["parallel assignment"]),
        ("a, b = b, a", []),
        ("a, b = pair", []),
        ("words = ['s'] * (count > 1)", ["sequence times a condition"]),
        ("@kernel\ndef f(a, b, c, d, e, f, g, h, i): ...", ["kernel with too many arguments"]),
    ],
)
def test_the_check_finds_each_fault(source, faults):
    assert [fault for _, fault in crowding(source)] == faults


def test_the_source_has_one_thought_a_line():
    faults = [
        f"{path.relative_to(support.ROOT)}:{line}: {fault}"
        for path in sorted(PACKAGE.rglob("*.py"))
        for line, fault in sorted(crowding(path.read_text()))
    ]
    assert not faults, "\n".join(faults)


def test_every_package_is_small_and_says_what_it_is_for():
    for marker in PACKAGE.rglob("__init__.py"):
        assert len(list(marker.parent.glob("*.py"))) <= MAX_FILES, marker.parent
        docstring = ast.get_docstring(ast.parse(marker.read_text()))
        assert docstring, marker
        assert not docstring.startswith("Internal"), marker
