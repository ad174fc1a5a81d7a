"""Policies, as pure functions of a described cluster and workload. The runtime and the simulator share them."""
