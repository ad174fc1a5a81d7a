"""Bolts for code written for Storm. The other built-in bolts are reached through `Stream`'s methods."""

from streamgpu.operators.storm.shell import ShellBolt
from streamgpu.operators.storm.tuples import TupleBolt, TupleCollector

__all__ = ["ShellBolt", "TupleBolt", "TupleCollector"]
