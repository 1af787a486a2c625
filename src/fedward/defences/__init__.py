"""The registries of built-in defences. Their classes can be imported from this package too."""

from typing import Any

from fedward.core.registry import Entry, Registry

DEFAULT_DEFENCE = "contrast"
DEFAULT_PEER_DEFENCE = "contrast"

_SERVER_ENTRIES = {
    "contrast": ("contrast.server:Contrast", "the default: detects backdoors by comparing a reply with the broadcast"),
    "indicator": ("indicator:Indicator", "BackdoorIndicator: injects an OOD task that backdoor training preserves"),
    "alignins": ("baselines.alignins:AlignIns", "AlignIns: rejects updates with outlying directions or signs"),
    "deepsight": ("baselines.deepsight:DeepSight", "DeepSight: rejects clusters that trained on few labels"),
    "flame": ("baselines.flame:Flame", "FLAME: keeps the majority cluster, clips it and adds noise"),
    "fltrust": ("baselines.fltrust:FLTrust", "FLTrust: weights updates by their cosine with the server's own"),
    "foolsgold": ("baselines.foolsgold:FoolsGold", "FoolsGold: down-weights clients with similar update histories"),
    "geometric-median": ("baselines.geometric_median:GeometricMedian", "RFA: the geometric median of the replies"),
    "mars": ("baselines.mars:Mars", "MARS: rejects the cluster with the higher backdoor energy"),
    "median": ("baselines.coordinate_wise:Median", "the coordinate-wise median"),
    "multi-krum": ("baselines.multi_krum:MultiKrum", "Multi-Krum: keeps the updates that are closest to others"),
    "multi-metrics": ("baselines.multi_metrics:MultiMetrics", "keeps the least outlying in L1, L2 and cosine"),
    "norm-clip": ("baselines.norm_clip:NormClip", "clips each update's L2 norm to a bound"),
    "rflbat": ("baselines.rflbat:Rflbat", "RFLBAT: keeps the most diverse cluster of updates"),
    "rlr": ("baselines.rlr:Rlr", "robust learning rate: reverses coordinates whose signs disagree"),
    "trimmed-mean": ("baselines.coordinate_wise:TrimmedMean", "the coordinate-wise trimmed mean"),
    "none": ("baselines.none:NoDefence", "plain averaging of the valid replies"),
}
_PEER_ENTRIES = {
    "contrast": ("contrast.peer:PeerContrast", "contrast among peers, with neighbours' triggers tested on local data"),
    "argus": ("argus.defence:Argus", "Argus: rejects a model if neighbours recover the same trigger"),
    "argus-local": ("argus.defence:ArgusLocal", "Argus without the neighbours' check"),
    "badfl": ("baselines.badfl:Badfl", "BaDFL as run by Argus: a node corrects its own model"),
    "multi-krum": ("baselines.multi_krum:PeerMultiKrum", "Multi-Krum: drops the neighbour furthest from the others"),
    "p2pcd": ("baselines.p2pcd:P2pcd", "clips neighbours' models tightly and the node's own loosely"),
    "none": _SERVER_ENTRIES["none"],
}
DEFENCES, PEER_DEFENCES = (
    Registry(kind, {name: Entry(f"{__name__}.{path}", text) for name, (path, text) in entries.items()})
    for kind, entries in (("federated defence", _SERVER_ENTRIES), ("decentralized defence", _PEER_ENTRIES))
)


def __getattr__(name: str) -> Any:
    for registry in (DEFENCES, PEER_DEFENCES):
        for key, entry in registry.entries.items():
            if entry.target.endswith(f":{name}"):
                return registry.load(key)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
