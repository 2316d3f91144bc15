"""Teams that use their threads however small the work is."""

from slidewin._bench.scaling.stopwatch import segments_of
from slidewin._runtime.thread_pool import PoolTeam


class EagerTeam(PoolTeam):
    """Programs are planned for `size` threads, and run on `most` of them. It counts their `tasks`."""

    def __init__(self, size, most=None):
        super().__init__(size)
        self._most, self.tasks = most or size, 0

    def threads_for(self, executable):
        self.tasks += sum(segment.most_tasks for segment in segments_of(executable))
        return min(self._most, executable.tasks)
