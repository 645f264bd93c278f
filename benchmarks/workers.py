"""Runs the attention benchmark's contenders in processes that compile together and time in turn.

Tracing holds Python's lock, so threads would not do. Each case has a process for its contenders in
JAX, and each optional package has one for all cases. A contender that fails, or that kills its
process, loses only that one measurement.
"""

import collections
import functools
import multiprocessing
import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from benchmarks.contenders import Contender
from benchmarks.workloads import Case

Figures = dict[str, Any]  # or a "failure" and its "traceback"

_JAX_PROBE = "benchmarks.contenders.in_jax:probe"
_TORCH_PROBE = "benchmarks.contenders.in_torch:probe"
_LIMITS = "benchmarks.contenders.in_jax:limits"
_MOST_IDLE_BYTES = 8 << 30  # on the card, in the processes of cases that are done


class Worker:
    """A process that prepares measurements and makes them. Functions go by "module:function"."""

    def __init__(self, probe: str) -> None:
        """`probe` raises if the process can no longer use the device. It is then replaced."""
        self._probe = probe
        self._start()

    def prepare(self, function: str, *args: Any) -> Figures:
        """Calls `function(*args)`, and keeps the measurement that it returns."""
        return self._attempt(_prepare, function, *args)

    def measure(self, function: str, *args: Any) -> Figures:
        return self._attempt(_measure, function, *args)

    def close(self) -> None:
        self._process.shutdown()

    def _start(self) -> Future:
        """Starts the process and has it open the device, which is slow."""
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._submit(_call, self._probe)

    def _attempt(self, *call: Any) -> Figures:
        job = self._submit(*call)
        if (error := job.exception()) is None:
            return job.result()
        if self._submit(_call, self._probe).exception():
            self.close()
            self._start().exception()  # waits, or the start would disturb the next timing
        return {"failure": f"{type(error).__name__}: {error}", "traceback": str(error.__cause__)}

    def _submit(self, *call: Any) -> Future:
        try:
            return self._process.submit(*call)
        except BrokenProcessPool as error:
            job = Future()
            job.set_exception(error)
            return job


class Workers:
    """All the processes of one run."""

    def __init__(self) -> None:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # they share the card's memory
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # idle threads would spin while another times
        self._open: dict[str, Worker] = {}
        self.environment: Figures = {}  # the device and its limits, known from the first result on

    def run(self, entries: dict[Case, list[Contender]]) -> Iterator[tuple[Case, str, Figures]]:
        """Yields the figures of each case's contenders, as they are measured."""
        cases, at_once = list(entries), 2 * (os.cpu_count() or 1)
        try:
            for start in range(0, len(cases), at_once):
                yield from self._run_together({c: entries[c] for c in cases[start:][:at_once]})
        finally:
            self._close(list(self._open))

    def _run_together(
        self, entries: dict[Case, list[Contender]]
    ) -> Iterator[tuple[Case, str, Figures]]:
        jobs = collections.defaultdict(list)
        for case, contenders in entries.items():
            for contender in contenders:
                jobs[self._worker_of(contender, case)].append((contender.prepare, case))
        if not self.environment:
            jobs[self._worker("limits", _JAX_PROBE)].append((_LIMITS,))
        prepared = _in_parallel(lambda w: {job: w.prepare(*job) for job in jobs[w]}, jobs)
        failures = {job: figures for each in prepared for job, figures in each.items()}

        done, idle_bytes = [], 0
        if not self.environment:
            self.environment = self._open["limits"].measure(_LIMITS)
            if "failure" in self.environment:
                raise RuntimeError("JAX cannot run.\n{traceback}".format(**self.environment))
            done.append("limits")
        for case, contenders in entries.items():
            for contender in contenders:
                job, worker = (contender.prepare, case), self._worker_of(contender, case)
                yield case, contender.name, failures[job] or worker.measure(*job)
            # JAX keeps its memory until the process ends. Ending is slow, and would disturb timing.
            done.append(case.name)
            idle_bytes += case.num_pools * case.kv_bytes + case.layers * case.q_bytes
            if idle_bytes > _MOST_IDLE_BYTES:
                self._close(done)
                done, idle_bytes = [], 0
        self._close(done)

    def _worker_of(self, contender: Contender, case: Case) -> Worker:
        if contender.package:
            return self._worker(contender.package, _TORCH_PROBE)
        return self._worker(case.name, _JAX_PROBE)

    def _worker(self, name: str, probe: str) -> Worker:
        if name not in self._open:
            self._open[name] = Worker(probe)
        return self._open[name]

    def _close(self, names: list[str]) -> None:
        _in_parallel(Worker.close, [self._open.pop(name) for name in names if name in self._open])


def _in_parallel(function: Callable[[Worker], Any], workers: Iterable[Worker]) -> list[Any]:
    workers = list(workers)
    with ThreadPoolExecutor(len(workers) or 1) as threads:
        return list(threads.map(function, workers))


# These run in the workers.


def _call(function: str, *args: Any) -> Any:
    return pkgutil.resolve_name(function)(*args)


_prepared = functools.cache(_call)


def _prepare(function: str, *args: Any) -> Figures:
    _prepared(function, *args)
    return {}


def _measure(function: str, *args: Any) -> Figures:
    return _prepared(function, *args)()
