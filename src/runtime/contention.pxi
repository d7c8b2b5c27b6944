# Falling back to one thread while other processes occupy the cores.
#
# A parallel region ends when its last thread does, so a descheduled thread costs a whole time slice. Each
# region adds its estimated serial time minus its elapsed time to `net_time_saved`. A negative total suspends
# threading for a multiple of its magnitude. Concurrent callers may lose an update, which is harmless.

from platform cimport get_time

cdef const double MAX_NET_TIME_SAVED = 0.02  # seconds, like all times here
cdef const double SUSPENSION_RATIO = 32
cdef const double MAX_SUSPENSION = 1
cdef const double WAKE_UP_TIME = 2e-4  # a smaller loss is no sign of contention

cdef double net_time_saved = MAX_NET_TIME_SAVED / 4
cdef double resume_time = 0


cdef inline bint is_threading_suspended() noexcept nogil:
    return get_time() < resume_time


cdef void record_parallel_region(double start_time, double serial_time) noexcept nogil:
    global net_time_saved, resume_time
    cdef double now = get_time(), time_saved = serial_time - (now - start_time)
    if time_saved < 0:
        time_saved = min(0, time_saved + WAKE_UP_TIME + serial_time / 4)
    net_time_saved = min(net_time_saved + time_saved, MAX_NET_TIME_SAVED)
    if net_time_saved < 0:
        resume_time = now + min(-net_time_saved * SUSPENSION_RATIO, MAX_SUSPENSION)
        net_time_saved = 0
