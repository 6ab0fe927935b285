"""Building the library, and writing a folder that is laid out as the CANN toolkit is."""

import os
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

import quantemu
from quantemu.capi.sources import headers, library_source
from quantemu.io.atomic import write_files
from quantemu.io.errors import InputError

_LIBRARY = "libascendcl.so"
# One library has every function. CANN's other names, old and new, are links to it.
_ALIASES = ("acl_rt", "nnopbase", "opapi", "opapi_math", "opapi_nn", "opapi_transformer")
_MANIFEST = "quantemu-files.txt"


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise InputError(f"the C++ compiler {command[0]} was not found; install g++ or clang++, or name one in CXX")
    return command


def _python_headers() -> str:
    folder = sysconfig.get_path("include")
    if not Path(folder, "Python.h").is_file():
        raise InputError(f"Python.h is not in {folder}; install Python's headers (on Debian, python3-dev)")
    return folder


def _libpython() -> Path:
    # A Python whose own executable is static, such as conda's, may still come with the shared library.
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    folders = dict.fromkeys([Path(sysconfig.get_config_var("LIBDIR")), Path(sys.base_prefix, "lib")])
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise InputError(
        f"the library embeds Python, but {name} is not in {' or '.join(map(str, folders))}; install it (on Debian, "
        "python3-dev), or use a Python that was configured with --enable-shared"
    )


def _build(files: dict[str, bytes]) -> bytes:
    """Return the library, compiled against the headers among `files`."""
    compiler, python_headers, libpython = _compiler(), _python_headers(), _libpython()
    paths = {"PYTHON": Path(sys.executable), "LIBPYTHON": libpython, "PACKAGE_ROOT": Path(quantemu.__file__).parents[1]}
    with TemporaryDirectory() as work:
        for name, content in {
            **files,
            "library.cpp": library_source(paths, bool(site.ENABLE_USER_SITE)).encode(),
        }.items():
            Path(work, name).parent.mkdir(parents=True, exist_ok=True)
            Path(work, name).write_bytes(content)
        # The old kind of rpath wins over LD_LIBRARY_PATH, where another build of this Python may be.
        linker = ["-soname", _LIBRARY, "--disable-new-dtags", "-rpath", str(libpython.parent), "-z", "nodelete"]
        command = [*compiler, "-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", f"-I{work}/include"]
        command += [f"-I{python_headers}", f"{work}/library.cpp", str(libpython), "-ldl", "-o", f"{work}/{_LIBRARY}"]
        command += [word for option in linker for word in ("-Xlinker", option)]
        finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if finished.returncode:
            raise InputError(f"{compiler[0]} could not build the library, which needs C++17: {finished.stderr[:2000]}")
        return Path(work, _LIBRARY).read_bytes()


def _earlier_files(home: Path) -> list[Path]:
    """Return what an earlier run wrote in `home`. Anything else there is an error."""
    if os.path.lexists(home) and not home.is_dir():
        raise InputError(f"{home} is not a folder")
    manifest, found = home / _MANIFEST, []
    ours = manifest.read_text("utf-8", "replace").splitlines() if manifest.is_file() else []
    for path in home.rglob("*"):
        if path.is_symlink() or not path.is_dir():
            if (name := path.relative_to(home).as_posix()) not in ours:
                raise InputError(f"{home} holds {name}, which cann-home did not write; choose a new or empty folder")
            found.append(path)
    return found


def _environment_script(home: Path) -> str:
    return (
        f"export ASCEND_HOME_PATH={shlex.quote(str(home))}\n"
        'export ASCEND_TOOLKIT_HOME="$ASCEND_HOME_PATH" ASCEND_CUSTOM_PATH="$ASCEND_HOME_PATH"\n'
        'export LD_LIBRARY_PATH="$ASCEND_HOME_PATH/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"\n'
    )


def write_home(home: Path) -> None:
    """Write the toolkit's stand-in into a folder that is new, is empty, or holds only an earlier one."""
    if not sys.platform.startswith("linux"):
        raise InputError(f"cann-home needs Linux, as CANN does, but this is {sys.platform}")
    earlier = _earlier_files(home)
    files = {f"include/{name}": text.encode() for name, text in headers().items()}
    files |= {f"lib64/{_LIBRARY}": _build(files), "set_env.sh": os.fsencode(_environment_script(home.resolve()))}
    links = [f"lib64/lib{name}.so" for name in _ALIASES]
    files = {_MANIFEST: "\n".join([_MANIFEST, *files, *links, ""]).encode(), **files}
    for path in earlier:
        if path.relative_to(home).as_posix() not in files:
            path.unlink()
    write_files({home / name: content for name, content in files.items()}, replace=True)
    for link in links:
        (home / link).symlink_to(_LIBRARY)
