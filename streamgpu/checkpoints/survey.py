"""Describes a store to people, in values that JSON can hold. It takes no lock and changes nothing."""

from typing import Any

from streamgpu.checkpoints import manifest as manifests
from streamgpu.checkpoints.documents import DamagedFileError
from streamgpu.checkpoints.listing import COMMITTED, COMMITTING, MANIFEST, CheckpointId, StoreListing
from streamgpu.checkpoints.manifest import Manifest
from streamgpu.checkpoints.reader import damage_in
from streamgpu.checkpoints.storage import Storage


def survey(storage: Storage, number: int | None = None) -> list[dict[str, Any]] | None:
    """Describe each checkpoint, or one, with the newest last. Return None if the folder is not a store."""
    with storage.doing("read"):
        while True:
            listing = StoreListing(storage.list())
            if not listing.names:
                return None
            record, record_damage = listing.record(storage)
            listing.pass_over_torn(storage, record)
            lineage = listing.lineage(record)
            # One that is being pruned has lost its manifest first.
            kept = lineage[-record.keep :] if record else lineage
            lineage = [id for id in lineage if id in kept or listing.has(id, MANIFEST)]
            checked: dict[str, str | None] = {}
            found = {id: _describe(storage, listing, id, checked) for id in lineage if number in (None, id.number)}
            if record_damage or any(each["damage"] for each in found.values()):
                # What a running job has pruned meanwhile is not damage.
                later = StoreListing(storage.list())
                if record_damage and not later.names.issuperset(listing.names):
                    continue
                pruned = [id for id in found if listing.has(id, MANIFEST) and not later.has(id, MANIFEST)]
                found = {id: each for id, each in found.items() if not (each["damage"] and id in pruned)}
                if pruned and not found and number is None:
                    continue
            unfinished = [id for id in listing.unfinished(record) if number in (None, id.number)]
            return [
                *found.values(),
                *({"number": id.number, "condition": "unfinished", "damage": []} for id in unfinished),
            ]


def _describe(
    storage: Storage, listing: StoreListing, id: CheckpointId, checked: dict[str, str | None]
) -> dict[str, Any]:
    is_committed = listing.is_savepoint or listing.has(id, COMMITTED)
    commit = COMMITTED if is_committed else COMMITTING if listing.has(id, COMMITTING) else "not begun"
    try:
        manifest = manifests.load(storage, id)
    except DamagedFileError as error:
        return {"number": id.number, "condition": "damaged", "damage": [str(error)], "commit": commit}
    for name, file in manifest.files.items():
        if name not in checked:
            checked[name] = damage_in(storage, file)
    damage = [each for name in manifest.files if (each := checked[name])]
    header = manifest.header
    return {
        "number": id.number,
        "condition": "damaged" if damage else "whole",
        "damage": damage,
        "commit": commit,
        "written_at": manifest.written_at.isoformat(timespec="milliseconds"),
        "status": header.status,
        "topology": header.topology,
        "job_id": manifest.job_id,
        "key_groups": header.key_groups,
        "provenance": vars(header.provenance),
        "manifest": id.file(MANIFEST),
        "bytes": sum(file.size for file in manifest.files.values()),
        "new_bytes": sum(file.size for name, file in manifest.files.items() if name.startswith(id.file(""))),
        "spouts": {name: manifests.encode_spout(spout) for name, spout in header.spouts.items()},
        "bolts": _bolts(manifest),
        "sinks": {
            name: {"prepared_bytes": sum(map(len, prepared)), "pending": any(prepared) and commit != COMMITTED}
            for name, prepared in header.sinks.items()
        },
    }


def _bolts(manifest: Manifest) -> dict[str, Any]:
    return {
        name: {
            "tasks": bolt.facts,
            "parts": {
                name: {
                    "rows": part.rows,
                    "bytes": sum(file.size for file in part.files),
                    "keys": None if part.keys is None else list(part.keys),
                    "columns": {field.name: str(field.type) for field in part.schema},
                }
                for name, part in bolt.parts.items()
            },
        }
        for name, bolt in manifest.bolts.items()
    }
