"""The name under which format 1 stores a `summary()`."""

from cgd._report import Report as Report
