"""Count the replays of CUDA graphs. Python calls `backward` and the optimizer only while one is captured."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

from ..state import ProbeState


class Graphs:
    def __init__(self, state: ProbeState) -> None:
        self._state = state
        self._being_captured: Any = None
        self._whole_steps: weakref.WeakSet[Any] = weakref.WeakSet()  # those that hold the optimizer's step

    def takes_the_step(self) -> bool:
        """Call this at an optimizer's step. True if it is only being captured, and so is made at each replay."""
        if self._being_captured is not None:
            self._whole_steps.add(self._being_captured)
        return self._being_captured is not None

    def install(self, graph_class: Any) -> list[Callable[..., Any]]:
        """Returns the hooks."""
        begin, end, run = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

        @functools.wraps(begin)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            result = begin(graph, *args, **kwargs)
            self._being_captured = graph
            return result

        @functools.wraps(end)
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            self._being_captured = None
            return end(graph, *args, **kwargs)

        @functools.wraps(run)
        def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
            result = run(graph, *args, **kwargs)
            if graph in self._whole_steps:
                self._state.slot.optimizer_steps += 1
            else:
                self._state.slot.replays += 1
            return result

        graph_class.capture_begin, graph_class.capture_end, graph_class.replay = capture_begin, capture_end, replay
        return [capture_begin, capture_end, replay]
