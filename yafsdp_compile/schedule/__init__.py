"""Plain data and pure functions: layouts, programs, the planner, the cost model and the executor."""
