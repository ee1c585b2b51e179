"""Processes that need not import torch, because they are forks of a server that has and has never used it.

`start_process` calls a function in one, and `Forked([...])` takes the words after `python`. The Python processes that
such a command starts in its turn (ranks, torchrun's workers, submitit's tasks) are forks of it, so the family tree is
the real one.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import types
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
from helpers import ENV, ROOT, TOY, wait_for

from trainer.launch import spawned
from trainer.parallel.stop import SIGNALS

FORGOTTEN = {"trainer", "hydra", "hydra_plugins", "omegaconf", "submitit", "toys"}
RANK_MAIN = "trainer.launch.spawned"
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["tests.preload"])


def start_process(function, *arguments):
    """Calls `function` in a new process that has our environment and our output, and returns that process."""
    with (
        Connection(os.dup(1)) as stdout,
        Connection(os.dup(2)) as stderr,
        pytest.MonkeyPatch.context() as patch,
    ):
        process = SERVER.Process(target=_call, args=(function, arguments, dict(os.environ), [stdout, stderr]))
        patch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))  # or it would be run again
        patch.setenv("PYTHONPATH", ENV["PYTHONPATH"])
        process.start()
    return process


def _call(function, arguments, env, outputs):
    os.close(forkserver._forkserver._forkserver_alive_fd)  # so that the server ends with the tests
    for standard, output in enumerate(outputs, 1):
        os.dup2(output.fileno(), standard)
    os.environ.clear()
    os.environ.update(env)
    function(*arguments)


class ForkedRank:
    """What `spawn.start_rank` returns, for the ranks of a run that is made in the tests' own process."""

    def __init__(self, pipe, env):
        self._process = start_process(_be_rank, pipe, env)
        self.pid = self._process.pid
        wait_for(lambda: self.poll() is not None or os.getpgid(self.pid) == self.pid)

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()


def _be_rank(pipe, env):
    os.setpgid(0, 0)
    os.dup2(pipe.fileno(), 0)
    pipe.close()
    os.environ.update(env)
    spawned.main()


def launch(*overrides, before=(), env=None, **options):
    """The command line on the toy experiment. `before` are words between `python` and `train.py`."""
    return Forked([*before, ROOT / "train.py", *TOY, *overrides], env, **options)


class Forked:
    """Behaves like a `subprocess.Popen` in a session of its own, with stdout and stderr together as text.

    `env` adds to the environment. `stdout` is a file descriptor to write to instead. With `new_session=False`
    it gets only a process group of its own, as a shell's job does, so that Ctrl-Z works.
    """

    def __init__(self, words, env=None, stdout=None, new_session=True):
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        numbers = [self._output.fileno() if stdout is None else stdout, self._output.fileno()]
        outputs = [Connection(os.dup(number)) for number in numbers]
        self._process = start_process(_begin, list(map(str, words)), ENV | (env or {}), outputs, new_session)
        self.pid = self._process.pid
        for output in outputs:
            output.close()
        RUNNING.append(self)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.shown(), timeout)
        return self.returncode

    def shown(self):
        """What it has written so far."""
        return os.pread(self._output.fileno(), 2**24, 0).decode()

    def communicate(self, timeout=None):
        self.wait(timeout)
        return self.shown(), None

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def close(self):
        if self.returncode is None:
            self.kill()
            self.wait()
        self._output.close()


RUNNING: list[Forked] = []  # conftest.py ends them after each test


def _begin(words, env, outputs, new_session):
    os.setsid() if new_session else os.setpgid(0, 0)
    for standard, output in enumerate(outputs, 1):
        os.dup2(output.fileno(), standard)
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    subprocess.Popen = _ForkingPopen
    _become_python(words, env, forget=False)


class _ForkingPopen(subprocess.Popen):
    def __init__(self, args, **options):
        words = [args] if isinstance(args, str | Path) else list(map(str, args))
        if words[0] == sys.executable:
            env, keep = options.get("env") or dict(os.environ), options.get("pass_fds", ())
            options["preexec_fn"] = lambda: _become_python(words[1:], env, keep, forget=RANK_MAIN not in words)
        super().__init__(args, **options)


def _become_python(words, env, keep=(), forget=True):
    """Does in this process what `exec` of `python WORDS` would, and never returns."""
    status = 1
    try:
        _reset_process(env, keep, forget)
        while words[0].startswith("-") and words[0] not in ("-c", "-m"):
            words = words[1:]
        sys.path[:0] = [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
        if words[0] == "-c":
            sys.argv = ["-c", *words[2:]]
            exec(words[1], {"__name__": "__main__"})
        elif words == ["-m", RANK_MAIN]:
            spawned.main()
        elif words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = words
            sys.path.insert(0, str(Path(words[0]).parent))
            runpy.run_path(words[0], run_name="__main__")
        status = 0
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
        else:
            status = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            threading._shutdown()  # with the hooks that end a pool's workers
            atexit._run_exitfuncs()
            sys.stdout.flush()
        finally:
            os._exit(status)


def _reset_process(env, keep, forget):
    gc.freeze()  # the parent's objects must not be finalised here
    gc.enable()
    atexit._clear()
    with Path(os.devnull).open() as nothing:  # in place of closing, so that no stale object meets a reused number
        for number in {int(path.name) for path in Path("/dev/fd").iterdir()} - {0, 1, 2, nothing.fileno(), *keep}:
            os.dup2(nothing.fileno(), number, inheritable=False)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    forkserver._forkserver.__init__()
    resource_tracker._resource_tracker.__init__()
    os.environ.clear()
    os.environ.update(env)
    for name in [name for name in sys.modules if forget and name.partition(".")[0] in FORGOTTEN]:
        del sys.modules[name]


def results_of_ranks(rank_main, count, folder):
    """Calls `rank_main(rank, folder)` in a process for each rank, and loads the RANK.pt that each has saved there."""
    import torch

    processes = [start_process(rank_main, rank, folder) for rank in range(count)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]
