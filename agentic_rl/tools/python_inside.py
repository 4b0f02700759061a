"""What runs inside the Python tool's sandbox: it limits itself, then runs the code in its input."""

import ast
import json
import sys
import traceback

from agentic_rl.tools.sandbox_inside import limit


def run(code: str) -> None:
    """As in a notebook, a last expression's value is printed."""
    names, tree = {"__name__": "__main__"}, ast.parse(code, "<code>")
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<code>", "exec"), names)
    if last:
        exec(compile(ast.Interactive([last]), "<code>", "single"), names)


def main() -> None:
    job = json.load(sys.stdin)
    limit(job)
    print(end="\0", flush=True)
    try:
        run(job["code"])
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == "<code>"]
        lines = traceback.format_list(frames[-3:]) + traceback.format_exception_only(error)
        sys.exit("".join(lines).strip())


if __name__ == "__main__":
    main()
