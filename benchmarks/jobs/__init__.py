"""Each engine's side of the benchmarks. A Python job takes a `suite.task.Task` as JSON, in its one argument."""
