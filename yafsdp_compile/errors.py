"""The exceptions that users may catch."""


class ShardingError(RuntimeError):
    """A model, or a use of it, that cannot be sharded correctly. The message gives the remedy."""


class RankMismatchError(ShardingError):
    """Ranks are about to run different collectives. No rank has gone on with another's wrong data."""
