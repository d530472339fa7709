"""Keeps an optimisation in a file, from which it goes on after a stop."""

import time
from pathlib import Path
from typing import Any

from difflab import processes, storage
from difflab.optimisation import Optimisation


class Checkpoint:
    """An optimisation's file, which only the first process reads and writes."""

    FORMAT = 1
    _LEAST_SECONDS, _MOST_SHARE = 0.5, 0.02  # between two writes, and of all the time spent writing

    def __init__(self, path: Path | None, optimisation: Optimisation) -> None:
        self._optimisation, self._due, self._settings = optimisation, 0.0, dict[str, Any]()
        self._path = path if processes.is_first() or not optimisation.is_shared else None

    def resume(self, **settings: Any) -> dict[str, Any]:
        """Go on from the file, if there is one, and return all that it holds. It must have the same `settings`."""
        self._settings, content = settings, {}
        if self._path is not None and self._path.exists():
            content = storage.load_tree(self._path, "checkpoint", self.FORMAT)
        if content := processes.from_first(content) if self._optimisation.is_shared else content:
            if content.get("settings", {}) != settings:
                raise ValueError(
                    f"The checkpoint is of a training with {content.get('settings')}, and this one has {settings}. "
                    "Restore those, or name another file."
                )
            self._optimisation.load_state_dict(content["optimisation"])
        return content

    def save_if_due(self, **others: Any) -> None:
        """In `after_step`."""
        if self._path is not None and (self._optimisation.ending or time.perf_counter() >= self._due):
            now = time.perf_counter()
            content = {"optimisation": self._optimisation.state_dict(), "settings": self._settings, **others}
            storage.save_tree(self._path, "checkpoint", self.FORMAT, content)
            self._due = now + max(self._LEAST_SECONDS, (time.perf_counter() - now) / self._MOST_SHARE)
