"""The planners: pure functions over frozen dataclasses, with no graph and no batch shape in sight."""
