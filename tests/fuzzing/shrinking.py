"""Cuts a program that fails down to a few lines."""

import ast
import dataclasses

from tests.fuzzing.judging import judge


def shrink(program):
    """Removes statements, and simplifies expressions, for as long as it fails in the same way."""
    failure, skipped = _failure(program), 0
    while True:
        for number, text in enumerate(_simpler_texts(program.text)):
            simpler = dataclasses.replace(program, text=text)
            if number >= skipped and _failure(simpler) == failure:
                program, skipped = simpler, number
                break
        else:
            if not skipped:
                return program
            skipped = 0


def _failure(program):
    try:
        verdict, detail = judge(program)
    except Exception:  # it is no longer valid Python
        return None
    return verdict, detail[:20] if verdict == "crashed" else None


def _simpler_texts(text):
    tree = ast.parse(text)
    for node in list(ast.walk(tree)):
        for field in ("body", "orelse") if isinstance(node, ast.stmt) else ():
            block = getattr(node, field, [])
            for number, statement in enumerate(block):
                for kept in [[], statement.body, statement.orelse] if isinstance(statement, ast.If) else [[]]:
                    rest = block[:number] + kept + block[number + 1 :]
                    yield from _with(tree, node, field, rest) if rest or field == "orelse" else ()
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Assign | ast.AugAssign):
            for part in ast.iter_child_nodes(node.value):
                if isinstance(part, ast.Call | ast.BinOp | ast.IfExp | ast.Subscript):
                    yield from _with(tree, node, "value", part)


def _with(tree, node, field, value):
    """The tree's text, with one field of one node replaced."""
    before = getattr(node, field)
    setattr(node, field, value)
    text = ast.unparse(tree)
    setattr(node, field, before)
    yield text
