"""Running the cells of a matrix. A cell that fails does not stop the others."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Collection
from pathlib import Path

from acdir_server.errors import CheckpointError, EngineStoppedError, GenerationError, RequestError, UsageError
from acdir_server.evaluation.comparison import CellResult, changed_problems
from acdir_server.evaluation.folder import FolderBusyError, RunFolder
from acdir_server.evaluation.local_source import Engines
from acdir_server.evaluation.matrix import Cell, Matrix
from acdir_server.evaluation.options import Plan, Shard
from acdir_server.evaluation.runner import Evaluation
from acdir_server.evaluation.summary import check_some_fit
from acdir_server.metrics.printable import printable

log = logging.getLogger(__name__)

_EXPLAINED_ERRORS = (CheckpointError, EngineStoppedError, GenerationError, RequestError, UsageError)


class MatrixRun:
    def __init__(self, matrix: Matrix, local_rank: int | None = None) -> None:
        self._matrix = matrix
        self._engines = Engines(local_rank)
        self._errors: dict[Path, Exception] = {}  # Keyed by cell folder.
        self._warned: set[tuple[str, str]] = set()

    async def run(self) -> None:
        # Check all cells first, so that a wrong path is reported at the start.
        ready, earlier = [], self._version_1_tasks()
        for cell in self._matrix.cells:
            try:
                warn = functools.partial(self._warn, cell)
                plan = _version_1_plan(cell, earlier.get(cell.folder.parent.name)) if earlier else cell.plan
                ready.append((cell, Evaluation(plan, self._matrix.output / cell.folder, self._engines, warn)))
            except Exception as error:
                self._fail(cell, error)
        try:
            for number, (cell, evaluation) in enumerate(ready, 1):
                await self._complete(cell, evaluation, f"[{number}/{len(ready)}] ")
            for cell, evaluation in ready:  # Retry cells that another process had locked.
                if isinstance(self._errors.get(cell.folder), FolderBusyError):
                    await self._complete(cell, evaluation)
            if any(cell.plan.client.trace for cell, _ in ready):
                changed = changed_problems(self._matrix, self.results())
                for cell, evaluation in ready:
                    if changed.get(cell.folder) and cell.folder not in self._errors:
                        await self._complete(cell, evaluation, retrace=sorted(changed[cell.folder]))
        finally:
            await self._engines.close()

    def _version_1_tasks(self) -> dict[str, str]:
        """Return the task of the stored cells of format version 1, by the name of their table's folder."""
        tasks = {}
        for file in self._matrix.output.glob("*/*/run.json"):
            with contextlib.suppress(UsageError, OSError):  # A damaged cell reports its own error later.
                if (run := RunFolder(file.parent).begun()) and run["format_version"] == 1:
                    tasks[file.parents[1].name] = run["problems"].get("task")
        if tasks:
            log.info("An earlier release began %s, so new cells get its defaults too.", self._matrix.output)
        return tasks

    def results(self) -> dict[Path, CellResult]:
        """Return the results in the folders, from any process. A cell that failed in this run gets a note."""
        found = {}
        for cell in self._matrix.cells:
            if result := CellResult.read(self._matrix.output / cell.folder):
                is_doubtful = not isinstance(self._errors.get(cell.folder), FolderBusyError | None)
                note = "an earlier run's, whose settings may differ" if is_doubtful else None
                found[cell.folder] = dataclasses.replace(result, note=note)
        return found

    def errors(self) -> list[str]:
        cells = (cell for cell in self._matrix.cells if cell.folder in self._errors)
        return [printable(f"{cell.name} on {cell.task}: {self._errors[cell.folder]}") for cell in cells]

    async def _complete(
        self, cell: Cell, evaluation: Evaluation, count: str = "", retrace: Collection[int] = ()
    ) -> None:
        try:
            label = printable(f"{count}{cell.name} on {cell.task}")
            check_some_fit(await evaluation.complete(Shard(), label, retrace))
            self._errors.pop(cell.folder, None)
        except Exception as error:
            self._fail(cell, error)

    def _fail(self, cell: Cell, error: Exception) -> None:
        if str(error) not in map(str, self._errors.values()):
            trace = None if isinstance(error, _EXPLAINED_ERRORS) else error
            log.error("%s", printable(f"{cell.name} on {cell.task}: {error}"), exc_info=trace)
        self._errors[cell.folder] = error

    def _warn(self, cell: Cell, message: str) -> None:
        if (cell.setting, message) not in self._warned:
            self._warned.add((cell.setting, message))
            log.warning("%s", printable(f"{cell.setting} on {cell.task}: {message}"))


def _version_1_plan(cell: Cell, stored_task: str | None) -> Plan:
    """Return the cell's plan in a matrix that format version 1 began, so that old and new cells are comparable."""
    task = cell.plan.task
    if stored_task == "file" and task.data and task.task == cell.task:  # The name, such as `gpqa`, was no task's then.
        task = task.model_copy(update={"task": "file"})
    return dataclasses.replace(cell.plan, task=task, is_version_1=True)
