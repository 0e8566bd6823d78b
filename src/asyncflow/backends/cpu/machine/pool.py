"""The thread pool, as generated code.

A caller offers its job to idle workers and starts on it at once. Each thread has its own range of the
tasks, and helps with the others' afterwards. An offer that isn't taken up in time is withdrawn, so a
worker that is asleep or descheduled delays nobody.
"""

import time

from asyncflow.backends.cpu.llvm.emit import Function, Module
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.ir import INT64
from asyncflow.ir.dtypes import INT32

MAX_THREADS = 256
# Longer than the gaps between the kernels of a call, or between calls in a loop.
SPIN_NANOSECONDS = 300_000
# Between tasks, a thread offers its core this often, so that an event loop needn't wait for the system's next
# tick. If it doesn't get the core back soon, the host is busy with more than that, and offers pause for this
# many times the loss.
YIELD_NANOSECONDS, SLOW_YIELD_NANOSECONDS, BACK_OFF = 150_000, 1_000_000, 50
# Words that different threads write lie this far apart: processors fetch cache lines in pairs.
LINE = 16

# The shared state starts with the count of calls in progress and the end of the pause in offers, then has a
# line for each worker.
_NO_YIELD_UNTIL = 1
STATE_WORDS = LINE * MAX_THREADS
_MAILBOX, _ASLEEP, _ALARM = range(3)
# A mailbox holds zero or a job's address, with this bit set once the worker has begun.
_TAKEN = 1

# A job starts with these words, then has a line for each thread's range of tasks.
KERNEL, ARGUMENTS, SCRATCH, SCRATCH_BYTES, _RANGES, _JOINED, _FAILED = range(7)
_NEXT, _END = range(2)

PYTHON_FUNCTIONS = (
    "PyThread_acquire_lock",
    "PyThread_allocate_lock",
    "PyThread_release_lock",
    "PyThread_start_new_thread",
)


def now(f: Function) -> Val:
    """Monotonic nanoseconds."""
    parts = f.array(2)
    f.call("clock_gettime", f.literal(time.CLOCK_MONOTONIC, INT32), parts, returns=INT32)
    return parts[0] * 10**9 + parts[1]


def emit_pool(module: Module) -> None:
    """Defines `share(job, tasks, threads, cores)`, which runs every task and says whether one failed."""
    _emit_work(module.function("work", 2))
    _emit_worker(module.function("worker", 1))
    _emit_share(module.function("share", 4))


def callers(f: Function) -> Pointer:
    return f.address_of("pool_state").pointer()


def _pause(f: Function) -> None:
    if f.cpu.is_x86:
        f.call("llvm.x86.sse2.pause")
    else:
        f.call("llvm.aarch64.hint", "i32 1")


def _emit_work(f: Function) -> None:
    job, seat = f.parameters[0].pointer(), f.parameters[1]
    kernel, arguments, ranges = job[KERNEL], job[ARGUMENTS], job[_RANGES]
    scratch = job[SCRATCH] + seat * job[SCRATCH_BYTES]
    yielded = f.variable(now(f))
    with f.loop(0, ranges) as turn:
        tasks = job + ((seat + turn) % ranges + 1) * LINE
        with f.repeat() as leave_if:
            task = (tasks + _NEXT).fetch_add(1)
            leave_if(task >= tasks[_END])
            with f.when(f.call(kernel, arguments, task, scratch, returns=INT64).differs(0)):
                (job + _FAILED).publish(1)
            with f.when((moment := now(f)) > yielded.value + YIELD_NANOSECONDS):
                yielded.value = _offer_core(f, moment)


def _offer_core(f: Function, moment: Val) -> Val:
    paused = callers(f) + _NO_YIELD_UNTIL
    with f.when(moment > paused.observe()):
        f.call("sched_yield", returns=INT32)
        lost = now(f) - moment
        with f.when(lost > SLOW_YIELD_NANOSECONDS):
            paused.publish(moment + lost.at_most(10 * SLOW_YIELD_NANOSECONDS) * BACK_OFF)
    return now(f)


def _emit_worker(f: Function) -> None:
    worker = f.parameters[0].pointer()
    mailbox = worker + _MAILBOX
    deadline = f.variable(now(f) + SPIN_NANOSECONDS)
    with f.repeat():
        with f.loop(0, 64):
            offer = mailbox.observe()
            with f.when(offer.differs(0)), f.when(mailbox.replace(offer, offer | _TAKEN)):
                f.call("work", offer, (offer.pointer() + _JOINED).fetch_add(1), returns=INT64)
                mailbox.publish(0)
                deadline.value = now(f) + SPIN_NANOSECONDS
            _pause(f)
        # Costs little on an idle core, and hands a busy one to whoever has real work.
        f.call("sched_yield", returns=INT32)
        with f.when(now(f) > deadline.value):
            _sleep(f, worker)
            deadline.value = now(f) + SPIN_NANOSECONDS


def _sleep(f: Function, worker: Pointer) -> None:
    """Whoever clears the flag owes the alarm one release, unless that is the worker itself."""
    (worker + _ASLEEP).exchange(1)
    must_wait = f.variable((worker + _MAILBOX).observe().equals(0))
    with f.when(~must_wait.value):
        must_wait.value = (worker + _ASLEEP).exchange(0).equals(0)
    with f.when(must_wait.value):
        f.call("PyThread_acquire_lock", worker[_ALARM], "i32 1", returns=INT32)


def _rouse(f: Function, worker: Pointer) -> None:
    """Starts or wakes a worker. Only the owner of its mailbox gets here."""
    with f.when(worker[_ALARM].equals(0)):
        alarm = f.call("PyThread_allocate_lock", returns=INT64)
        with f.when(alarm.differs(0)):
            worker[_ALARM] = alarm
            f.call("PyThread_acquire_lock", alarm, "i32 1", returns=INT32)
            f.call("PyThread_start_new_thread", f.address_of("worker"), worker.address, returns=INT64)
    with f.when((worker + _ASLEEP).observe().differs(0)), f.when((worker + _ASLEEP).exchange(0).differs(0)):
        f.call("PyThread_release_lock", worker[_ALARM])


def _emit_share(f: Function) -> None:
    address, tasks, threads, cores = f.parameters
    job, state = address.pointer(), callers(f)
    # Every other call in progress has a core's worth of work too.
    eligible = cores - state.observe()
    ranges = threads.at_most(tasks).at_most(eligible + 1).at_least(1)
    job[_RANGES], job[_JOINED], job[_FAILED] = ranges, 1, 0
    with f.loop(0, ranges) as seat:
        own = job + (seat + 1) * LINE
        own[_NEXT], own[_END] = tasks * seat // ranges, tasks * (seat + 1) // ranges

    offered, count = f.array(MAX_THREADS), f.variable(0)
    with f.loop(0, eligible) as index, f.when(count.value + 1 < ranges):
        worker = state + (index + 1) * LINE
        with f.when((worker + _MAILBOX).replace(0, address)):
            _rouse(f, worker)
            offered[count.value] = worker.address
            count.value += 1

    f.call("work", address, 0, returns=INT64)

    with f.loop(0, count.value) as index:
        mailbox = offered[index].pointer() + _MAILBOX
        with f.when(~mailbox.replace(address, 0)):
            spins = f.variable(0)
            with f.repeat() as leave_if:
                leave_if(mailbox.observe().differs(address | _TAKEN))
                _pause(f)
                spins.value += 1
                with f.when((spins.value % 256).equals(0)):
                    f.call("sched_yield", returns=INT32)
    f.give((job + _FAILED).observe())
