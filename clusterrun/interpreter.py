"""Keeps a user's Python packages out of clusterrun's own processes.

PYTHONPATH and the user site are meant for the user's program. They may hold another pydantic, or packages built for
another Python, and both come before the folder that clusterrun is installed in. So the command takes them off its
`sys.path`, and starts every other process with flags that leave them out. No variable is changed: the program gets
them as they were.

Some installations depend on those folders: clusterrun is on PYTHONPATH itself, or pip has left out a dependency that a
loaded module provided. Such an installation borrows the folders. Its processes are told of them on the command line,
and begin in this file, so that nothing a job's `setup` does to the variables can take them away.

This file is loaded while the user's folders still come first, so at the top it imports only what Python already has.
"""

import os
import site
import sys

# What must be importable without the user's folders: each dependency, and those that all their releases need in turn.
REQUIRED_MODULES = (
    *("filelock", "jinja2", "msgspec", "psutil", "pydantic", "pynvml", "rich", "submitit", "typer", "webencodings"),
    *("yaml", "annotated_types", "cloudpickle", "markdown_it", "markupsafe", "mdurl", "pydantic_core", "pygments"),
    "typing_extensions",
)

_BORROWED_OPTION = "clusterrun_path"  # as in `python -X clusterrun_path=FOLDER:FOLDER`
_HOME = os.path.realpath(os.path.dirname(os.path.dirname(__file__)))  # the folder that holds the package


def own_python(*, in_workdir: bool = False) -> list[str]:
    """The command that starts a process of clusterrun's own. Add `-u` if wanted, then `-m MODULE` or `-c CODE`.

    Pass `in_workdir` for one that starts among the user's files: Python would look for modules there first.
    """
    command = [sys.executable, "-E"]
    if sys.flags.no_user_site or _foreign_user_site():
        command.append("-s")
    borrowed = _borrowed_folders()
    if borrowed:
        command += ["-X", f"{_BORROWED_OPTION}={os.pathsep.join(borrowed)}"]
    if borrowed or in_workdir:
        command.append(os.path.abspath(__file__))
    return command


def leave_out_the_users_packages() -> None:
    """Changes `sys.path`. For the command alone: a program that imports clusterrun keeps its own."""
    borrowed = _borrowed_folders()
    sys.path[:] = _with_borrowed(_own_folders(), borrowed)


def leave_out_the_working_directory() -> None:
    """`python -m` puts it first on `sys.path`, where a user's `yaml.py` would be taken for the library."""
    try:
        working_directory = os.getcwd()
    except FileNotFoundError:  # it was deleted, and Python has left it out
        return
    if sys.path[0] == working_directory and working_directory != _HOME:
        del sys.path[0]


def folders_of_a_job() -> list[str]:
    """Where this interpreter looks for packages when a job runs it as `python`, with the user's folders."""
    return [*_pythonpath(), *_foreign_user_site(), *sys.path]


def _borrowed_folders() -> list[str]:
    """The user's folders if this installation can't do without them, and otherwise none."""
    if given := sys._xoptions.get(_BORROWED_OPTION):
        return str(given).split(os.pathsep)
    folders = _users_folders()
    if _HOME in folders:
        return list(dict.fromkeys([_HOME, *folders]))
    if not folders:
        return []
    own = _own_folders()
    lacking = [name for name in REQUIRED_MODULES if not holds(own, name)]
    return folders if any(holds(folders, name) for name in lacking) else []


def holds(folders: list[str], module: str) -> bool:
    """Whether the module is in one of the folders. Nothing is imported from them."""
    from importlib.machinery import PathFinder

    found = PathFinder.find_spec(module, folders)
    return found is not None and found.origin is not None  # a plain folder of that name has no origin


def _with_borrowed(own: list[str], borrowed: list[str]) -> list[str]:
    """Folders that clusterrun itself came with go first, as on PYTHONPATH. Those that only fill a gap go last."""
    return [*borrowed, *own] if _HOME in borrowed else [*own, *borrowed]


def _own_folders() -> list[str]:
    users = _users_folders()
    if not users:
        return list(sys.path)
    return [folder for folder in sys.path if _resolved(folder) not in users]


def _users_folders() -> list[str]:
    """Those that the user's environment has put on this process's `sys.path`."""
    named = [] if sys.flags.ignore_environment else _pythonpath()
    folders = [*named, *_foreign_user_site()]
    if not folders:
        return []
    # A PYTHONPATH may also name the interpreter's own folders, which Python then lists only once.
    library = os.path.dirname(os.__file__)
    of_python = [library, os.path.join(library, "lib-dynload"), *site.getsitepackages()]
    kept = {_resolved(folder) for folder in of_python}
    return [folder for folder in folders if folder not in kept]


def _pythonpath() -> list[str]:
    value = os.environ.get("PYTHONPATH")
    return [_resolved(entry) for entry in value.split(os.pathsep)] if value else []


def _foreign_user_site() -> list[str]:
    """The user site, unless Python does not use it or clusterrun was installed there, with `pip install --user`."""
    if not site.ENABLE_USER_SITE:
        return []
    folder = site.getusersitepackages()
    try:
        names = os.listdir(folder)
    except OSError:
        names = []
    has_clusterrun = any(name.partition("-")[0] == "clusterrun" for name in names)
    return [] if has_clusterrun else [_resolved(folder)]


def _resolved(folder: str) -> str:
    """An empty entry, which `PYTHONPATH=src:$PYTHONPATH` often leaves, means the working directory."""
    try:
        return os.path.realpath(folder)
    except FileNotFoundError:  # the working directory was deleted
        return folder


def _run_with_borrowed_folders(arguments: list[str]) -> None:
    """Does what Python does with `[-u] -m MODULE ...` or `[-u] -c CODE ...`, but ignores the working directory."""
    own = sys.path[1:]  # the first is this file's folder
    sys.path[:] = _with_borrowed(own, _borrowed_folders())
    if arguments[0] == "-u":
        arguments = arguments[1:]
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    kind, target, *rest = arguments
    sys.argv[:] = [kind, *rest]
    if kind == "-c":
        exec(target, {"__name__": "__main__"})
    else:
        import runpy

        runpy.run_module(target, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run_with_borrowed_folders(sys.argv[1:])
