"""The exceptions that users may catch, and the refusals that several parts make."""


class ShardingError(RuntimeError):
    """A model, or a use of it, that cannot be sharded correctly. The message gives the remedy."""


class RankMismatchError(ShardingError):
    """Ranks are about to run different collectives. No rank has gone on with another's wrong data."""


def mixed_tensors(operation: object) -> ShardingError:
    """The error for an operator that gets both shards and plain tensors."""
    return ShardingError(
        f"{operation} got a sharded parameter or gradient (a DTensor) together with a plain tensor. To compute with a "
        f"weight, read `module.weight` inside any module's forward, where it is whole. Add adapters before sharding. "
        f"Otherwise use tensor.full_tensor() on every rank, work inside `with yafsdp_compile.unsharded(model):`, or "
        f"keep the parameter whole with shard(model, replicate=[...])."
    )


def mean_gradient(use: object) -> ShardingError:
    """The error for a use of what `autograd.grad` returned that could tell the mean from a rank's own gradient."""
    return ShardingError(
        f"{use} got the result of autograd.grad for a sharded parameter. That is the mean over all ranks, where DDP "
        f"would give this rank's own gradient. For this rank's, keep the parameter whole with shard(model, "
        f"replicate=[...]). For the mean, assign it to .grad first, or call .full_tensor() on every rank."
    )


def lost_write_message(name: str) -> str:
    return (
        f"The model writes to its parameter {name} while it runs, but that is a gathered or cast copy, so the write "
        f"would be lost. Compute a new tensor instead (weight * mask), change the parameter between calls, or keep "
        f"it whole with shard(model, replicate=[...]), in the dtype that the model computes in."
    )


def no_storage_message(name: str) -> str:
    return f"{name} is on the meta device. Call yafsdp_compile.load or yafsdp_compile.initialize first."


class SettingError(ShardingError, ValueError):
    """An argument or an option that cannot work."""
