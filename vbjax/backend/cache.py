"""The on-disk cache of vbjax's own compiled programs.

An entry is a serialised executable, so loading it skips tracing as well as compilation. Any
failure to read or write an entry is a cache miss.
"""

__lazy_modules__ = ["importlib.metadata"]

import contextlib
import functools
import hashlib
import importlib.metadata
import io
import os
import pickle
import platform
import stat
import sys
import tempfile
from pathlib import Path
from typing import Any, final

import jax

from vbjax.errors import build_argument_error

DISABLE_VARIABLE = "VBJAX_DISABLE_CACHE"
DIRECTORY_VARIABLE = "VBJAX_CACHE_DIR"
MAX_CACHE_BYTES = 2**30
ENTRY_SUFFIX = ".program"
# The libraries whose code is traced into a program, or compiles it.
LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "equinox", "optax", "numpyro")
# The other packages whose classes describe the structure of a program's arguments.
STRUCTURE_PACKAGES = ("builtins", "numpy", "jaxlib", "equinox")

_settings: dict[str, Path] = {}


def enable_cache(directory: str | os.PathLike[str] | None = None) -> None:
    """Also cache the programs that contain your own functions, with JAX's persistent cache.

    vbjax caches its own programs by default. This call extends caching to user-defined models,
    `vb.replicate` and `jax.jit`, which are then traced but not compiled in later processes. Call
    it before the first fit. If JAX already has a cache directory, JAX keeps it.

    Parameters
    ----------
    directory : str or os.PathLike, optional
        The directory of both caches. By default `$VBJAX_CACHE_DIR`, or else `vbjax` under
        `$XDG_CACHE_HOME` or `~/.cache`. A leading `~` is the home directory.

    Returns
    -------
    None

    Examples
    --------
    >>> import jax
    >>> import vbjax as vb
    >>> vb.enable_cache()
    >>> jax.config.jax_compilation_cache_dir is not None
    True
    """
    if not isinstance(directory, str | os.PathLike | None):
        raise build_argument_error("directory", "a path, or None", directory)
    if directory is not None:
        _settings["directory"] = Path(os.path.abspath(os.path.expanduser(directory)))
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    jax.config.update("jax_compilation_cache_dir", str(_get_cache_directory()))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # JAX's default threshold of one second would exclude most small models.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _get_cache_directory() -> Path:
    if configured := _settings.get("directory") or os.environ.get(DIRECTORY_VARIABLE):
        return Path(configured).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vbjax"


def _hash_source() -> bytes:
    """Return a digest of the package's source files."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


_IMPORTED_SOURCE_DIGEST = _hash_source()


def _describe_processor() -> list[str]:
    """Return the processor's model and instruction sets or, outside Linux, the host's name."""
    cpu_info = Path("/proc/cpuinfo")
    if not cpu_info.exists():
        return [platform.machine(), platform.node()]
    first_core = cpu_info.read_text().partition("\n\n")[0].splitlines()
    fields = ("model", "cpu family", "flags", "Features", "CPU part", "isa")
    return [platform.machine(), *(line for line in first_core if line.startswith(fields))]


@functools.cache
def _describe_installation() -> tuple[Any, ...]:
    """Return everything besides a call's signature that determines an executable."""
    Path(__file__).stat()  # raises in a zipped package, whose source was not hashed
    versions = [importlib.metadata.version(name) for name in LIBRARIES]
    compiler_flags = os.environ.get("XLA_FLAGS")
    return _IMPORTED_SOURCE_DIGEST, sys.version, versions, compiler_flags, _describe_processor()


@final
class _SignaturePickler(pickle.Pickler):
    """Rejects code from outside vbjax, whose changes the source digest would not detect."""

    def reducer_override(self, value: Any) -> Any:
        if callable(value):
            owner = value if hasattr(value, "__qualname__") else type(value)
            package = owner.__module__.partition(".")[0]
            is_structure = isinstance(value, type) and package in STRUCTURE_PACKAGES
            if package != "vbjax" and not is_structure:
                raise pickle.PicklingError(f"{owner.__qualname__} is not part of vbjax.")
        return NotImplemented


def find_entry_path(signature: object) -> Path | None:
    """Return the path of the program with this `signature`, or None if it cannot be cached.

    It cannot be if the cache is disabled, if `signature` refers to a user's function or class, or
    if another user could write to the directory: loading an entry executes its code.
    """
    if os.environ.get(DISABLE_VARIABLE, "0") not in ("", "0"):
        return None
    with contextlib.suppress(Exception):
        description = io.BytesIO()
        pickler = _SignaturePickler(description)
        pickler.fast = True  # without a memo, equal signatures have equal pickles
        pickler.dump((_describe_installation(), signature))
        directory = _get_cache_directory() / "programs"
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(directory.stat()):
            return directory / (hashlib.sha256(description.getvalue()).hexdigest() + ENTRY_SUFFIX)
    return None


def _is_private(status: os.stat_result) -> bool:
    """Return whether only this user can write to a file. Windows has no such mode bits."""
    if not hasattr(os, "getuid"):
        return True
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def read_entry(path: Path) -> bytes | None:
    """Return the payload at `path`, or None unless `write_entry` stored it there for this user."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        checksum = file.read(hashlib.sha256().digest_size)
        payload = file.read()
        if _is_private(os.fstat(file.fileno())) and checksum == _compute_checksum(path, payload):
            with contextlib.suppress(OSError):
                os.utime(path)
            return payload
    return None


def write_entry(path: Path, payload: bytes) -> None:
    """Store `payload` atomically, and evict the least recently used entries."""
    with contextlib.suppress(OSError):
        if _hash_source() != _IMPORTED_SOURCE_DIGEST:  # modules loaded later may be newer
            return
        # With the entries' suffix, a file that a killed process leaves is evicted in its turn.
        with tempfile.NamedTemporaryFile(
            dir=path.parent, suffix=ENTRY_SUFFIX, delete_on_close=False
        ) as file:
            file.write(_compute_checksum(path, payload) + payload)
            file.close()
            os.replace(file.name, path)
        _evict_entries(path.parent)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries, until the rest take at most `MAX_CACHE_BYTES`."""
    statuses = {}
    for path in directory.glob("*" + ENTRY_SUFFIX):
        with contextlib.suppress(FileNotFoundError):  # another process evicted or renamed it
            statuses[path] = path.stat()
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime, reverse=True):
        total_bytes += statuses[path].st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
