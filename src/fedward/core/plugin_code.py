"""Tracks the files of users' own plug-ins, so that edits are detected."""

import ast
import importlib
import inspect
import py_compile
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path

from fedward.core.errors import FedwardError

# Plug-in -> each of its modules -> (source file, its content at import time).
_imported_plugins: dict[str, dict[str, tuple[Path, bytes]]] = {}


def import_plugin(module: str) -> None:
    """Import a user's module, and record the content of its source files."""
    importlib.import_module(module)
    if module in _imported_plugins or not hasattr(sys.modules[module], "__file__"):
        return
    _imported_plugins[module] = {name: (file, file.read_bytes()) for name, file in find_code_files(module).items()}
    for file, _ in _imported_plugins[module].values():
        # By default Python misses an edit that keeps a file's size and comes within the same second.
        with suppress(OSError):
            py_compile.compile(str(file), invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH, quiet=2)


def unload_edited_plugins() -> None:
    """Unload each plug-in that has an edited source file, so that its next use imports it again."""
    importlib.invalidate_caches()
    for plugin, modules in list(_imported_plugins.items()):
        if any(not file.is_file() or file.read_bytes() != source for file, source in modules.values()):
            for name in _imported_plugins.pop(plugin).keys() - {"__main__"}:
                sys.modules.pop(name, None)


def find_code_files(module: str) -> dict[str, Path]:
    """Return the source files of an imported module, and of its imports from its own directory or package."""
    try:
        module_file = Path(inspect.getfile(sys.modules[module]))
    except TypeError:
        raise FedwardError(f"the module {module!r} has no file; put the plug-in in a .py file") from None
    root = module_file.parents[min(module.count(".") + (module_file.stem == "__init__"), len(module_file.parents) - 1)]
    package = module.partition(".")[0]
    installed = root.name in ("site-packages", "dist-packages")
    files = {module: module_file}
    queue = [module]
    while queue:
        importer = queue.pop()
        for name in _list_imports(importer, files[importer]):
            top, stem = name.partition(".")[0], root.joinpath(*name.split("."))
            if name in files or top == "fedward" or (installed and top != package):
                continue
            if file := next(filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py"))), None):
                files[name] = file
                queue.append(name)
    return files


def _list_imports(module: str, file: Path) -> Iterator[str]:
    """Yield each name that may be a module which `module` imports, including its parent package."""
    parent = module.rpartition(".")[0]
    if parent:
        yield parent
    package = module if file.stem == "__init__" else parent
    with suppress(SyntaxError, ValueError, ImportError):  # a compiled module, or a broken one that never runs
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
