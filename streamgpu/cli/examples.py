"""The examples at the foot of each command's help."""

import typer

_EXAMPLES = {
    "run": [
        "job.py --ui",
        "job.py --param day=2026-01-31 --checkpoint state/ --report report.json",
        "a.py b.py",
        "job.sql",
    ],
    "sql": ["orders.jsonl bids=kafka://localhost:9092/bids", "orders.csv -e 'SELECT COUNT(*) FROM orders'"],
    "explain": ["job.py --device cuda", "job.py --format mermaid"],
    "demo": ["", "--events 10000000 --no-ui"],
    "doctor": [""],
    "schema": ["events.jsonl", "kafka://localhost:9092/bids"],
    "peek": ["events.csv", "kafka://localhost:9092/bids -n 3"],
    "ui": ["--cluster head:6379"],
    "submit": ["job.py --cluster head:6379 --checkpoint s3://bucket/state"],
    "list": ["--cluster head:6379", "--workers --json"],
    "kill": ["hot-auctions", "hot-auctions --drain"],
    "activate": ["hot-auctions"],
    "deactivate": ["hot-auctions"],
    "rebalance": ["word-count -e count=4"],
    "drain": ["node-2", "node-2 --undo"],
    "checkpoints list": ["state/", "state/ --json"],
    "checkpoints inspect": ["state/"],
    "checkpoints check": ["job.py state/", "job.py state/ --rename-state totals=sums --drop-state top"],
    "savepoint": ["state/ savepoints/monday", "hot-auctions s3://bucket/monday --cluster head:6379"],
    "simulate plan": ["cluster.json workload.json --policy heft"],
    "simulate dag": ["graph.json"],
    "simulate packing": ["--nodes nodes.csv --pods pods.csv --policy fgd"],
    "simulate scenario": ["bursts", "flooding --seeds 3 --json"],
}


def add_examples(app: typer.Typer, path: str = "") -> None:
    for command in app.registered_commands:
        assert command.callback is not None
        name = path + (command.name or command.callback.__name__)
        if name in _EXAMPLES:
            command.epilog = epilog(*(f"{name} {arguments}" for arguments in _EXAMPLES[name]))
    for group in app.registered_groups:
        assert group.typer_instance is not None
        add_examples(group.typer_instance, f"{path}{group.name} ")


def epilog(*examples: str) -> str:
    return "\n\n".join(["Examples:", *(f"$ streamgpu {each}".rstrip() for each in examples)])
