"""Print a checkout's public names, each with its parameters: `python list_names.py CHECKOUT`."""

import ast
import sys
from pathlib import Path


def parameters(function):
    """Names in order. A `*` stands before those that are keywords only, and `=` marks a default."""
    given = function.args
    positional = [each.arg for each in given.posonlyargs + given.args]
    required = len(positional) - len(given.defaults)
    names = [name + "=" * (index >= required) for index, name in enumerate(positional)]
    keywords = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    names += ["*"] * bool(given.kwonlyargs) + [k.arg + "=" * bool(d) for k, d in keywords]
    return ",".join(name for name in names if name not in ("self", "cls"))


def names_in(body, prefix=""):
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names = (each.id for each in ast.walk(target) if isinstance(each, ast.Name))
                yield from (prefix + name for name in names if name[0] != "_")
        elif isinstance(node, ast.ClassDef) and node.name[0] != "_":
            yield prefix + node.name
            yield from names_in(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef) and (node.name[0] != "_" or node.name == "__init__"):
            is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
            yield prefix + node.name + ("" if is_property else f"({parameters(node)})")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for path in sorted(root.glob("vlp/**/*.py")):
        module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        print(module, *names_in(ast.parse(path.read_text()).body))
