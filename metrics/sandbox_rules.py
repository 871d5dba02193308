"""The sandbox's rules: the files that Landlock allows, and the system calls that seccomp allows.

The libraries are imported where they are used, since a system may lack one guard and still have the other.
"""

import errno
import glob
import os
import resource
import site
import socket
import sys
import termios
from collections.abc import Iterable
from typing import Any

SHARED_MEMORY = os.path.realpath("/dev/shm")  # `multiprocessing` keeps its locks there.

# Not all of /usr or /etc: projects are kept in /usr/src, and credentials in /etc.
_SYSTEM = (
    *(f"{root}/{name}" for root in ("", "/usr", "/usr/local") for name in ("bin", "lib", "lib32", "lib64", "libexec")),
    *("/usr/share", "/nix/store", "/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types", "/etc/fonts"),
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/sys/devices/system/cpu", "/dev/random", "/dev/urandom"),
)

# These calls act on the process itself, on descriptors that it holds, or on paths that Landlock checks.
_ALLOWED_CALLS = """
    read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek sendfile copy_file_range splice
    close close_range dup dup2 dup3 fcntl flock fsync fdatasync ftruncate fadvise64 pipe pipe2 memfd_create
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents getdents64
    getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr getcwd chdir fchdir umask mkdir mkdirat rmdir
    symlink symlinkat mmap munmap mremap mprotect madvise msync mincore brk membarrier mbind get_mempolicy
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 eventfd2
    listen accept accept4 sendto recvfrom sendmsg recvmsg shutdown getsockname getpeername getsockopt setsockopt
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack signalfd4 pause
    restart_syscall alarm getitimer setitimer timer_create timer_settime timer_gettime timer_delete timerfd_create
    timerfd_settime timerfd_gettime nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    execve exit exit_group wait4 waitid futex set_robust_list set_tid_address rseq arch_prctl prctl sched_yield
    getpid getppid gettid getpgid getpgrp getsid getuid geteuid getgid getegid getresuid getresgid getgroups capget
    getrlimit getrusage getpriority getcpu getrandom uname sysinfo sched_getaffinity sched_getparam sched_getscheduler
    sched_get_priority_min sched_get_priority_max
"""
_FIXED_LIMITS = (resource.RLIMIT_CPU, resource.RLIMIT_AS, resource.RLIMIT_FSIZE, resource.RLIMIT_CORE)
_CLONE_THREAD = 0x10000
_SOCKET_TYPE = 0xF  # The other bits are flags.

# The supervisor decides the following calls. A file is given as the indexes of two arguments: its folder's descriptor
# and its path. Without a descriptor the path starts at the working directory; without a path it is the descriptor.
FileArguments = tuple[int | None, int | None]
# Landlock does not check these calls, or not in its early versions.
METADATA_CALLS: dict[str, FileArguments] = {
    **dict.fromkeys(("chmod", "chown", "lchown", "utime", "utimes", "truncate"), (None, 0)),
    **dict.fromkeys(("setxattr", "lsetxattr", "removexattr", "lremovexattr"), (None, 0)),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), (0, None)),
    **dict.fromkeys(("fchmodat", "fchownat", "utimensat"), (0, 1)),
}
# Landlock checks these calls, but cannot tell the program's shared memory from that of other processes.
NAMING_CALLS: dict[str, list[FileArguments]] = {
    **{name: [(None, 0)] for name in ("open", "creat", "unlink", "mknod")},
    **{name: [(0, 1)] for name in ("openat", "unlinkat", "mknodat")},
    **{name: [(None, 0), (None, 1)] for name in ("link", "rename")},
    **{name: [(0, 1), (2, 3)] for name in ("linkat", "renameat", "renameat2")},
}
SOCKET_CALLS = ("bind", "connect")
SIGNAL_CALLS = ("kill", "tkill", "tgkill")
FORK_CALLS = ("fork", "vfork", "clone")
_SUPERVISED = (*METADATA_CALLS, *NAMING_CALLS, *SOCKET_CALLS, *SIGNAL_CALLS, *FORK_CALLS)


def readable_paths() -> list[str]:
    """Return the real paths of Python, its installed packages and the system's libraries.

    `sys.prefix` and `sys.path` are left out, since either may hold the user's project.
    """
    python = [sys.executable, f"{sys.prefix}/pyvenv.cfg", os.path.dirname(os.__file__), *site.getsitepackages()]
    python += [f"{sys.base_prefix}/{name}" for name in ("lib", sys.platlibdir, "share/zoneinfo")]
    python += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    folders = filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    libraries = [file for folder in folders for file in glob.glob(f"{glob.escape(folder)}/lib*.so*")]
    return sorted({os.path.realpath(path) for path in (*python, *libraries, *_SYSTEM) if os.path.exists(path)})


def is_within(path: str, roots: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{root}/") for root in roots)


def restrict_files(readable: Iterable[str], folder: str, output: str) -> None:
    """Let this process and its children read only `readable`, and write only `folder` and `output`."""
    from landlock import FSAccess, Ruleset

    ruleset = Ruleset()
    read = FSAccess.READ_FILE | FSAccess.EXECUTE
    write = FSAccess.READ_FILE | FSAccess.WRITE_FILE | (FSAccess.TRUNCATE & ruleset.restrict_rules)
    for path in (*readable, "/proc/self"):
        ruleset.allow(path, rules=read | FSAccess.READ_DIR if os.path.isdir(path) else read)
    ruleset.allow(folder, rules=ruleset.restrict_rules & ~(FSAccess.MAKE_CHAR | FSAccess.MAKE_BLOCK))
    ruleset.allow(output, "/dev/null", "/dev/zero", rules=write)
    if os.path.isdir(SHARED_MEMORY):
        ruleset.allow(SHARED_MEMORY, rules=write | FSAccess.MAKE_REG | FSAccess.REMOVE_FILE)
    ruleset.apply()


def call_filter(is_supervised: bool) -> Any:
    """Return the seccomp filter, not yet loaded. An unlisted call fails as on a kernel that lacks it."""
    from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, NE, NOTIFY, Arg, SyscallFilter

    calls = SyscallFilter(ERRNO(errno.ENOSYS))

    def add(action: int, name: str, *conditions: Arg) -> None:
        if (number := _number(name)) is not None:
            calls.add_rule(action, number, *conditions)

    for name in _ALLOWED_CALLS.split():
        add(ALLOW, name)
    for name in _SUPERVISED:
        add(NOTIFY if is_supervised else ALLOW, name, *([Arg(0, MASKED_EQ, _CLONE_THREAD, 0)] * (name == "clone")))
    add(ALLOW, "clone", Arg(0, MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))
    for name in ("socket", "socketpair"):  # A datagram socket could send to any address without connecting.
        add(ALLOW, name, Arg(0, EQ, socket.AF_UNIX), Arg(1, MASKED_EQ, _SOCKET_TYPE, socket.SOCK_STREAM))
    add(ERRNO(errno.ENETUNREACH), "socket", Arg(0, NE, socket.AF_UNIX))
    for name in ("setsid", "setpgid"):  # Made no-ops, so that one signal to the group ends every process.
        add(ERRNO(0), name)
    for request in (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD):
        add(ALLOW, "ioctl", Arg(1, EQ, request))
    for kind in range(resource.RLIMIT_RTTIME + 1):  # Root could raise a limit, so the fixed ones can only be read.
        add(ALLOW, "prlimit64", Arg(0, EQ, 0), Arg(1, EQ, kind), *([Arg(2, EQ, 0)] * (kind in _FIXED_LIMITS)))
    return calls


def supervised_numbers() -> list[tuple[int | None, str]]:
    """Return the number and the name of each call that the supervisor decides."""
    return [(_number(name), name) for name in _SUPERVISED]


def _number(name: str) -> int | None:
    """Return None for a call that this architecture or this version of libseccomp lacks."""
    from pyseccomp import Arch, resolve_syscall

    number = resolve_syscall(Arch.NATIVE, name)
    return number if number >= 0 else None
