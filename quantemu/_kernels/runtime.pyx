"""The chosen code path, the floating-point mode, and the thread team that runs tasks."""

from cpython.exc cimport PyErr_CheckSignals
from cython.parallel cimport parallel, threadid
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset
from posix.time cimport CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID, clock_gettime, timespec
from posix.types cimport clockid_t

from quantemu._kernels.micro cimport IEEE_MODE, Kernels, get_fp_mode, quantemu_usable_path, round_up, set_fp_mode

import operator
import os

from quantemu._kernels import host


cdef extern from "<pthread.h>" nogil:
    """
    #ifdef _OPENMP
    #define OPENMP_BUILT 1
    #else
    #define OPENMP_BUILT 0
    #endif
    #ifdef __SANITIZE_ADDRESS__
    #define MOST_SPARE_BYTES ((size_t)0)  // a block that is larger than asked for would hide overruns
    #else
    #define MOST_SPARE_BYTES ((size_t)2 << 20)
    #endif
    #define take_next(counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)
    """
    ctypedef struct pthread_t:
        pass

    bint OPENMP_BUILT
    size_t MOST_SPARE_BYTES  # for each thread
    int64_t take_next(int64_t *)
    int pthread_create(pthread_t *, void *, void *(*)(void *) noexcept nogil, void *)
    int pthread_join(pthread_t, void **)


HAS_OPENMP = OPENMP_BUILT
MAX_THREADS = 1024
FORCED_PATH = os.environ.get("QUANTEMU_ISA", "").strip().lower()

cdef double SECONDS_BETWEEN_SIGNAL_CHECKS = 0.1
cdef double NANOSECONDS_WORTH_A_THREAD = 8000
# For `settle_account`. A scheduler's time slice, and so a typical stall, is a few milliseconds.
cdef double WAKE_UP_SECONDS = 250e-6  # a thread that is late by less had a free core
cdef double STALL_WEIGHT = 2  # a stall means that we took a core from someone else, too
cdef double PAUSE_PER_LOSS = 16
cdef double LARGEST_LOSS = 0.03
cdef double LARGEST_CREDIT = 0.04  # more than any one loss, so that a single hiccup pauses nothing

cdef const Kernels *chosen = NULL  # until first use, so that a program can catch a bad QUANTEMU_ISA
cdef int thread_count = 1
cdef double team_resumes_at = 0  # until this time, the calling thread works alone
cdef bint forked = host.is_fork_child()


def available_isas():
    """Return the code paths that this CPU can run, slowest first."""
    names = []
    while quantemu_usable_path(len(names)) != NULL:
        names.append(quantemu_usable_path(len(names)).name.decode())
    return tuple(names)


def get_isa():
    """Return the name of the code path in use."""
    return current_kernels().name.decode()


def set_isa(name):
    """Use the named code path from now on, in every thread. Results don't depend on it."""
    global chosen
    names = available_isas()
    if name not in names:
        raise ValueError(f"the code path must be one that this CPU and build have ({', '.join(names)}), not {name!r}")
    chosen = quantemu_usable_path(names.index(name))


def get_num_threads():
    """Return how many threads a kernel may use. It is always 1 in a build without OpenMP."""
    return thread_count


def set_num_threads(n):
    """Set how many threads a kernel may use, for the whole process. Results don't depend on it."""
    global thread_count, team_resumes_at
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"the number of threads must be an integer, not {n!r}")
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    thread_count, team_resumes_at = n if OPENMP_BUILT else 1, 0


cdef class ieee_mode:
    """Run a block with rounding to nearest and with subnormals, then give the thread its own mode back."""

    cdef uint64_t saved

    def __enter__(self):
        self.saved = get_fp_mode()
        set_fp_mode(IEEE_MODE)

    def __exit__(self, _kind, _value, _traceback):
        set_fp_mode(self.saved)


cdef const Kernels *current_kernels() except NULL:
    if chosen == NULL:
        try:
            set_isa(FORCED_PATH or available_isas()[-1])
        except ValueError as error:
            raise ValueError(f"QUANTEMU_ISA: {error}") from None
    return chosen


cdef int threads_for(double nanoseconds) noexcept:
    """How many threads are worth waking for work that takes one about this long."""
    return <int>max(1.0, min(<double>thread_count, nanoseconds / NANOSECONDS_WORTH_A_THREAD))


cdef struct Shift:
    double cpu_seconds, end


cdef struct Team:
    Task task
    const void *work
    int64_t next, count
    int threads
    char *scratch
    size_t scratch_size
    double deadline
    Shift *shifts  # what each thread did in the last parallel region


cdef double read_clock(clockid_t clock) noexcept nogil:
    cdef timespec time
    clock_gettime(clock, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


cdef double now() noexcept nogil:
    return read_clock(CLOCK_MONOTONIC)


cdef void take_tasks(Team *team, int thread) noexcept nogil:
    cdef uint64_t host_mode = get_fp_mode()
    set_fp_mode(IEEE_MODE)
    cdef int64_t index = take_next(&team.next)
    while index < team.count:
        team.task(team.work, index, team.scratch + thread * team.scratch_size)
        if index + 1 == team.count or now() > team.deadline:
            break
        index = take_next(&team.next)
    set_fp_mode(host_mode)


cdef void work_shift(Team *team, int thread) noexcept nogil:
    cdef double start = now(), cpu_start = read_clock(CLOCK_THREAD_CPUTIME_ID)
    take_tasks(team, thread)
    cdef double cpu_seconds = read_clock(CLOCK_THREAD_CPUTIME_ID) - cpu_start, end = now()
    # Some sandboxes count CPU time in coarse ticks, so that it seems to stand still.
    team.shifts[thread] = Shift(cpu_seconds or end - start, end)


cdef void *run_team(void *team) noexcept nogil:
    with parallel(num_threads=(<Team *>team).threads):
        work_shift(<Team *>team, threadid())
    return NULL


cdef double run_together(Team *team, double start) noexcept nogil:
    """Run tasks on all the threads until the deadline. Return the seconds gained over one thread, less the stalls."""
    cdef pthread_t leader
    memset(team.shifts, 0, team.threads * sizeof(Shift))
    if not forked:
        run_team(team)
    # After a fork, GNU OpenMP waits for ever on the workers that this thread had. A new thread gets new ones.
    elif pthread_create(&leader, NULL, run_team, team) == 0:
        pthread_join(leader, NULL)
    else:
        work_shift(team, 0)

    cdef double gain = start - now(), stall = 0
    cdef int thread
    for thread in range(team.threads):
        gain += team.shifts[thread].cpu_seconds
        stall = max(stall, team.shifts[thread].end - start - team.shifts[thread].cpu_seconds - WAKE_UP_SECONDS)
    return gain - STALL_WEIGHT * stall


cdef void settle_account(double start, double gain) noexcept:
    """Pause the team once its losses outweigh its recent gains, for long enough that trying again costs little.

    OpenMP's threads spin while they wait for each other. On cores that other processes use too, they spend whole
    time slices waiting for one that isn't running. The wait policy is no cure, as PyTorch shares it with us.
    """
    global team_resumes_at
    team_resumes_at = max(team_resumes_at, start - PAUSE_PER_LOSS * LARGEST_CREDIT)
    team_resumes_at += PAUSE_PER_LOSS * min(-gain, LARGEST_LOSS)


cdef struct Memory:
    void *start
    size_t size


# Scratch memory stays for the next call. Freed, it often goes back to the system, and every page faults again.
cdef Memory spare = Memory(NULL, 0)


cdef Memory take_memory(size_t size) except *:
    global spare
    cdef Memory memory = spare
    spare = Memory(NULL, 0)
    if memory.size < size:
        free(memory.start)
        memory = Memory(malloc(size), size)
    if memory.start == NULL:
        raise MemoryError(f"cannot allocate {size} bytes of scratch memory")
    return memory


cdef void give_back(Memory memory) noexcept:
    global spare
    if spare.start == NULL and memory.size <= thread_count * MOST_SPARE_BYTES:
        spare = memory
    else:
        free(memory.start)


cdef int run_tasks(Task task, const void *work, int64_t count, int threads, size_t scratch_size) except -1:
    """Run task(work, 0) to task(work, count - 1) in IEEE mode, without the GIL, and stop for Ctrl-C between them."""
    cdef Team team
    cdef double start, gain
    team.task, team.work, team.next, team.count = task, work, 0, count
    team.threads = <int>min(threads, count)
    team.scratch_size = round_up(scratch_size, 128)
    cdef Memory memory = take_memory(team.threads * (team.scratch_size + sizeof(Shift)) + 128)
    team.scratch = <char *>((<uintptr_t>memory.start + 127) & ~<uintptr_t>127)
    team.shifts = <Shift *>(team.scratch + team.threads * team.scratch_size)
    try:
        while team.next < count:
            start = now()
            team.deadline = start + SECONDS_BETWEEN_SIGNAL_CHECKS
            if team.threads > 1 and start >= team_resumes_at:
                with nogil:
                    gain = run_together(&team, start)
                settle_account(start, gain)
            else:
                with nogil:
                    take_tasks(&team, 0)
            PyErr_CheckSignals()
    finally:
        give_back(memory)
    return 0


cdef struct PeakWork:
    const Kernels *kernels
    int integers
    int64_t rounds


cdef void spin(const void *work, int64_t _index, char *_scratch) noexcept nogil:
    cdef const PeakWork *peak = <const PeakWork *>work
    peak.kernels.peak_loop(peak.integers, peak.rounds)


def measure_peak(kind):
    """Return the operations per second of this path's innermost "int8" or "float32" instruction, on all threads."""
    cdef PeakWork work = PeakWork(current_kernels(), ("float32", "int8").index(kind), 100_000)
    cdef int64_t tasks = 50 * thread_count
    cdef double operations = work.kernels.peak_loop(work.integers, work.rounds) * tasks, best = 0, start
    for _ in range(5):
        start = now()
        run_tasks(spin, &work, tasks, thread_count, 0)
        best = max(best, operations / (now() - start))
    return best


def _note_fork():
    global forked
    forked = True


os.register_at_fork(after_in_child=_note_fork)
set_num_threads(min(host.default_threads(), MAX_THREADS))
