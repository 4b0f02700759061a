"""A digest of the user's code, with all of their own modules that it imports."""

import ast
import site
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from agentic_rl.core.agent_path import is_in_a_file, split_agent_path
from agentic_rl.core.errors import UserError
from agentic_rl.core.memo import fingerprint

_SCRIPTS = (".py", ".sh", ".js")  # a file that the code names, it probably runs
_PACKAGE = Path(__file__).parents[1]


def code_digest(path: str) -> str:
    """A digest of `file.py:name`, `module:name` or a program, wherever its project is.

    Imports are read from the source, so one inside a function counts before it has run. Comments
    and layout do not count. Docstrings do, as a tool's is part of the prompt.
    """
    source, name = split_agent_path(path)
    if is_in_a_file(path):
        search = _Search(Path(source).absolute().parent)
        entry = [Path(source).absolute()]
    else:
        search = _Search(Path.cwd(), own_package=source.partition(".")[0])
        entry = list(search.module(source))
    waiting, digests = list(entry), dict[Path, str]()
    while waiting:
        if (file := waiting.pop()) not in digests:
            content, tree = _read(file)
            digests[file] = fingerprint(ast.unparse(tree) if tree else content.hex())
            waiting += search.used_by(file, tree) if tree else ()
    others = sorted((file.name, own) for file, own in digests.items() if file not in entry)
    return fingerprint([name, [digests[file] for file in entry], others])


def _read(file: Path) -> tuple[bytes, ast.Module | None]:
    try:
        content = file.read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # importing the file gives them
            return content, ast.parse(content) if file.suffix in ("", ".py") else None
    except (SyntaxError, ValueError):  # a program in another language
        return content, None
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}") from error


class _Search:
    """Finds the files of the user's modules without importing them."""

    def __init__(self, folder: Path, own_package: str = "") -> None:
        self._folders, self._own_package = [str(folder), *sys.path], own_package
        libraries = [*site.getsitepackages(), site.getusersitepackages()]
        self._installed = [_PACKAGE, *map(Path, libraries)]

    def used_by(self, file: Path, tree: ast.Module) -> Iterator[Path]:
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from self.module(alias.name)
            elif isinstance(node, ast.ImportFrom):
                package = file.parents[node.level - 1] if node.level else None
                for alias in node.names:  # which may be a submodule
                    yield from self.module(f"{node.module or ''}.{alias.name}".strip("."), package)
            elif name := _imported_by_call(node):
                yield from self.module(name)
            elif isinstance(node, ast.Constant) and _names_a_script(node.value):
                yield from filter(Path.is_file, [file.parent / str(node.value)])

    def module(self, name: str, package: Path | None = None) -> Iterator[Path]:
        """Its file, after those of the packages that it is in. `package` holds a relative one."""
        top, *inner = name.split(".")
        if package:
            yield from filter(Path.is_file, [package / "__init__.py"])
            spec = PathFinder.find_spec(top, [str(package)])
        else:
            spec = self._top_level(top)
        while spec:
            if spec.origin and spec.origin.endswith(".py"):
                yield Path(spec.origin)
            folders = list(spec.submodule_search_locations or ())
            spec = PathFinder.find_spec(inner.pop(0), folders) if inner else None

    def _top_level(self, name: str) -> ModuleSpec | None:
        if not name or name in sys.stdlib_module_names:
            return None
        # The other finders know a project that is installed as editable.
        others = (finder.find_spec(name, None) for finder in sys.meta_path)
        spec = PathFinder.find_spec(name, self._folders) or next(filter(None, others), None)
        if not spec or name == self._own_package:
            return spec
        place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
        return None if any(map(place.is_relative_to, self._installed)) else spec


def _imported_by_call(node: ast.AST) -> str:
    match node:
        case ast.Call(
            ast.Name("import_module") | ast.Attribute(attr="import_module"),
            [ast.Constant(str(name)), *_],
        ):
            return name
    return ""


def _names_a_script(value: object) -> bool:
    is_short = isinstance(value, str) and len(value) < 200 and value.isprintable()
    return is_short and str(value).endswith(_SCRIPTS)
