"""A least-recently-used cache of compiled programs, bounded by the bytes of their workspaces."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import wraps
from itertools import count
from weakref import ref

from deltaprop.backends.ops import Program


@dataclass(slots=True)
class _Entry:
    key: Hashable
    program: Program
    last_use: int
    nbytes: int = 0
    owner: Callable[[], object] = lambda: None  # A weak reference to the object that ran the program last.


class ProgramCache:
    """Holds at most `max_programs` programs and `max_bytes` of their memory.

    The `working_set_size` most recent programs are exempt from `max_bytes` while their owners are alive, so that a
    large model does not reallocate its workspace on every call.

    There is no lock: eviction also runs from the garbage collector, and each dict operation here is atomic.
    """

    def __init__(self, max_bytes: int, max_programs: int, working_set_size: int) -> None:
        self._max_bytes, self._max_programs, self._working_set_size = max_bytes, max_programs, working_set_size
        self._entries_by_key: dict[Hashable, _Entry] = {}
        self._entries_by_program_id: dict[int, _Entry] = {}
        self._clock = count()

    def memoize(self, build_program: Callable[..., Program]) -> Callable[..., Program]:
        """Decorate a function that builds a program from hashable positional arguments."""

        @wraps(build_program)
        def get_program(*key: Hashable) -> Program:
            entry = self._entries_by_key.get(key)
            if entry is None:
                entry = self._entries_by_key.setdefault(key, _Entry(key, build_program(*key), next(self._clock)))
                self._entries_by_program_id[id(entry.program)] = entry
            return entry.program

        return get_program

    def record_use(self, program: Program, owner: object) -> None:
        """Call after each run, because a program allocates its workspace when it runs."""
        entry = self._entries_by_program_id.get(id(program))
        if entry is None:  # It was evicted during the run.
            return
        entry.last_use = next(self._clock)
        if entry.owner() is not owner or entry.nbytes != program.nbytes:
            entry.owner, entry.nbytes = ref(owner, self._evict_entries), program.nbytes
            self._evict_entries()

    def _evict_entries(self, _deleted_owner: object = None) -> None:
        entries = sorted(self._entries_by_program_id.copy().values(), key=lambda entry: entry.last_use, reverse=True)
        total_bytes = 0
        for index, entry in enumerate(entries):
            is_exempt = index < self._working_set_size and entry.owner() is not None
            if is_exempt or (index < self._max_programs and total_bytes + entry.nbytes <= self._max_bytes):
                total_bytes += 0 if is_exempt else entry.nbytes
            else:
                self._entries_by_program_id.pop(id(entry.program), None)
                self._entries_by_key.pop(entry.key, None)
