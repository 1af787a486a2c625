"""Reads what the report shows of each run."""

import json
import zipfile
from pathlib import Path

import numpy as np

from fedward.core.errors import FedwardError
from fedward.report.graph import compute_success_by_distance, summarise_graph
from fedward.report.images import encode_heat_map, encode_image
from fedward.report.verdict_summary import summarise_verdicts
from fedward.results.pooling import read_results
from fedward.results.run_directory import RunDirectory, flatten_settings
from fedward.results.summary import Record


def read_runs(directory: Path) -> list[Record]:
    """Return each run's result with its `run`, `status`, `curves` and `scores`, reading one run's rounds at a time."""
    results = []
    for run, result in read_results(directory):
        rounds = run.read_rounds()
        curves = {key: {r["round"]: r.get(key) for r in rounds} for key in ("accuracy", "backdoor_accuracy")}
        curves["distance"] = compute_success_by_distance(run.manifest, rounds)
        points = {key: [point for point in curve.items() if point[1] is not None] for key, curve in curves.items()}
        scores = [(v["poisoned"], v["score"]) for r in rounds for v in r["verdicts"] if v["score"] is not None]
        status = "finished" if result["finished"] else "failed" if result["error"] else "unfinished"
        results.append(result | {"run": run, "status": status, "curves": points, "scores": scores})
    if not results:
        raise FedwardError(f"no run has started in {directory}; run the study's command again")
    return results


def read_details(run: RunDirectory) -> Record:
    """Return the variables of the macros in `run.html`."""
    manifest = run.manifest
    verdicts = [{**verdict, "round": record["round"]} for record in run.read_rounds() for verdict in record["verdicts"]]
    roles = {
        manifest["sole_holder"]: "only holder of a class",
        **dict.fromkeys(manifest["twins"], "matched control"),
        **dict.fromkeys(manifest["attackers"], "attacker"),
    }
    provenance = {key: manifest[key] for key in ("plugins", "inputs", "versions", "device", "identity")}
    settings = flatten_settings(manifest["settings"] | provenance)
    return {
        "manifest": manifest,
        "summary": summarise_verdicts(verdicts, roles) if verdicts else None,
        "graph": summarise_graph(manifest, verdicts) if manifest["edges"] else None,
        "triggers": _read_triggers(run) if run.triggers_file.exists() else None,
        "settings": [(key, json.dumps(value, ensure_ascii=False)) for key, value in settings],
    }


def _read_triggers(run: RunDirectory) -> Record:
    try:
        with np.load(run.triggers_file) as arrays:
            clean, triggered, recovered = arrays["clean"], arrays["stamped"], arrays["recovered"]
            metadata = json.loads(arrays["about"].item())
            texts = json.loads(arrays["texts"].item()) if "texts" in arrays else []
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise FedwardError(f"{run.triggers_file} is damaged; delete it for a report without its images") from None
    # A semantic or edge-case trigger has its own images, so the two counts can differ.
    pairs = list(zip(clean, triggered, strict=False)) if run.manifest["attackers"] else []
    return {
        "id": (triggered.tobytes(), str(texts), bool(run.manifest["attackers"])),  # equal for runs with one trigger
        "examples": [tuple(map(encode_image, pair)) for pair in pairs],
        "texts": texts if run.manifest["attackers"] else [],
        "actual": encode_heat_map(np.mean([after - before for before, after in pairs], axis=0)) if pairs else None,
        "recovered": [{**item, "image": encode_heat_map(t)} for item, t in zip(metadata, recovered, strict=True)],
    }
