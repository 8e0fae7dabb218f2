"""With this folder on PYTHONPATH, Fedtide's own modules find the standard library as it is on Windows.

Other libraries keep the real one, since their builds for this platform need it. Child processes inherit this.
"""

import builtins
import errno
import fcntl
import os

MISSING_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}
MISSING_NAMES = {
    "os": """
        O_CLOEXEC O_DIRECTORY O_DSYNC O_NOFOLLOW O_NONBLOCK O_SYNC O_TMPFILE WNOHANG chown fchmod fchown
        fdatasync fork getegid geteuid getgid getloadavg getpgid getpgrp getuid killpg lockf memfd_create
        mkfifo nice pipe2 posix_fadvise posix_spawn pread preadv pwrite pwritev register_at_fork
        sched_getaffinity sched_setaffinity set_blocking setpgid setpgrp setsid statvfs sync sysconf uname
        wait
    """,
    "signal": """
        SIGALRM SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGUSR1 SIGUSR2 alarm pause
        pthread_kill pthread_sigmask setitimer sigwait
    """,
    "socket": "AF_UNIX MSG_DONTWAIT SO_PEERCRED SO_REUSEPORT",
}


def _open(path, flags, *more):
    if os.path.isdir(path):  # noqa: PTH112
        raise PermissionError(errno.EACCES, "Windows opens no folder", path)
    return os.open(path, flags, *more)


def _fsync(file):
    if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Windows syncs only what is open for writing")
    os.fsync(file)


_DIFFERENT = {"os": {"name": "nt", "open": _open, "fsync": _fsync}, "sys": {"platform": "win32"}}
_import = builtins.__import__


class _OnWindows:
    def __init__(self, module):
        vars(self).update(_DIFFERENT.get(module.__name__, {}), _module=module)

    def __getattr__(self, name):
        if name in MISSING_NAMES.get(self._module.__name__, "").split():
            raise AttributeError(f"Windows has no {self._module.__name__}.{name}")
        return getattr(self._module, name)

    def __setattr__(self, name, value):
        setattr(self._module, name, value)


def _import_as_on_windows(name, globals=None, locals=None, fromlist=(), level=0):
    module = _import(name, globals, locals, fromlist, level)
    if not str(getattr((globals or {}).get("__spec__"), "name", "")).startswith("fedtide"):
        return module
    if name in MISSING_MODULES:
        raise ModuleNotFoundError(f"Windows has no module {name}", name=name)
    # An extension module imports through here too, with a list, and needs the module itself.
    return _OnWindows(module) if name in {*MISSING_NAMES, *_DIFFERENT} and fromlist != [] else module


if __name__ == "sitecustomize":
    builtins.__import__ = _import_as_on_windows
