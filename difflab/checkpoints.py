"""Keeps an optimisation in a file, from which it goes on after a stop."""

import time
from collections.abc import Callable
from typing import Any

from difflab import descriptions, processes, storage
from difflab.descriptions import Description
from difflab.optimisation import Optimisation


class Checkpoint:
    """An optimisation's file, which only the first process reads and writes.

    Args:
        describe: Says what is being optimised, as it is now. A file of something else is refused. Whatever changes in
            this while the optimisation runs, as a task's counter does, is no part of what it is.
        tuning: Options that may change until the optimisation has ended, after which they could have no effect.
    """

    FORMAT = 1
    _LEAST_SECONDS, _MOST_SHARE = 0.5, 0.02  # between two writes, and of all the time spent writing
    _MOST_NAMED = 3  # differences, in an error

    def __init__(
        self,
        path: storage.PathLike | None,
        optimisation: Optimisation,
        describe: Callable[[], Description] = dict,
        tuning: Description | None = None,
    ) -> None:
        self._optimisation, self._due, self._settings = optimisation, 0.0, dict[str, Any]()
        is_keeper = processes.is_first() or not optimisation.is_shared
        self._path = storage.expanded(path) if path is not None and is_keeper else None
        self._describe, self._description, self._tuning = describe, describe() if self._path else {}, tuning or {}

    def resume(self, **settings: Any) -> dict[str, Any]:
        """Go on from the file, if there is one, and return all that it holds. It must have the same `settings`."""
        self._settings = settings
        try:
            content: dict[str, Any] | Exception = self._read()
        except (OSError, ValueError) as error:
            content = error  # for all processes to raise
        content = processes.from_first(content) if self._optimisation.is_shared else content
        if isinstance(content, Exception):
            raise content
        if content:
            self._optimisation.load_state_dict(content["optimisation"])
            self._description = content.get("description", self._description)
        return content

    def save_if_due(self, **others: Any) -> None:
        """In `after_step`."""
        if self._path is not None and (self._optimisation.ending or time.perf_counter() >= self._due):
            now = time.perf_counter()
            self._description = descriptions.unchanged(self._description, self._describe())
            content = {"optimisation": self._optimisation.state_dict(), "settings": self._settings, **others}
            content |= {"description": self._description, "tuning": self._tuning}
            storage.save_tree(self._path, "checkpoint", self.FORMAT, content)
            self._due = now + max(self._LEAST_SECONDS, (time.perf_counter() - now) / self._MOST_SHARE)

    def _read(self) -> dict[str, Any]:
        if self._path is None:
            return {}
        if not self._path.is_file():
            storage.destination(self._path)  # to fail before the work, and not after its first iteration
            return {}
        content = storage.load_tree(self._path, "checkpoint", self.FORMAT)
        before = content.get("description", {}) | descriptions.describe(content.get("settings", {}))
        before |= content.get("tuning", {}) if content["optimisation"]["ending"] else {}
        now = self._description | self._tuning | descriptions.describe(self._settings)
        if content.get("settings", {}).keys() != self._settings.keys():
            raise ValueError(f"{self._path} is of another kind of run. Name another file.")
        if changed := descriptions.differences(before, now):
            named = "; ".join(descriptions.in_words(path, before, now) for path in changed[: self._MOST_NAMED])
            raise ValueError(
                f"{self._path} is of another training: {named}. Restore that, or name another file. If it differs at "
                "every start, call torch.manual_seed before building what is drawn at random and not trained, and "
                "move start times and the names of logs from the task and the policy to a callback."
            )
        return content
