"""The package's one error and one warning."""

UNPREPARED = (
    "This model gets its mHC mixers after it was wrapped, sharded or started on several processes, so they would "
    "not be kept equal across ranks. Call mhc_compile.prepare(model, args) on every rank, before DDP, fully_shard, "
    "parallelize_module or the split into pipeline stages."
)
UNOPENED = (
    "{} opens a chain of checkpoint format 1, whose first branch takes the opening read. That branch is cut by a graph "
    "break, starts with an autograd.Function, or runs other ops than in eval mode. Compile the model with "
    'backend="mhc", with no break in that branch.'
)


class MHCError(RuntimeError):
    """The model cannot be run, changed or loaded as asked. The message gives the cause and the fix."""


class MHCWarning(UserWarning):
    """A residual add stays plain, or a mixer goes untrained, where the user may expect otherwise."""
