"""The registry of built-in attacks. An attack defines how an attacker trains, and a trigger what it injects."""

from fedward.core.registry import Entry, Registry

_ENTRIES = {
    "none": ("base:Attack", "no attacker"),
    "vanilla": ("vanilla:Vanilla", "trains on batches that are partly poisoned"),
    "pgd": ("pgd:PGD", "projects its update onto an L2 ball"),
    "neurotoxin": ("neurotoxin:Neurotoxin", "avoids the coordinates with the largest clean gradient"),
    "chameleon": ("chameleon:Chameleon", "contrastive training maps poisoned images into the target class"),
    "replacement": ("replacement:Replacement", "constrains its update, and scales it to survive averaging"),
    "dba": ("dba:DBA", "each attacker injects one piece of the trigger"),
    "erase-indicator": ("erase_indicator:EraseIndicator", "unlearns Indicator's task, then poisons"),
    "mirage": ("mirage:Mirage", "optimises a blend that gives images the target class's features"),
    "a3fl": ("a3fl:A3FL", "optimises a patch that survives unlearning"),
    "iba": ("iba:IBA", "trains a network that perturbs each image"),
    "3dfed": ("three_d_fed:ThreeDFed", "colluders match honest norms, add noise and decoys, and adapt"),
    "layerwise": ("layerwise:Layerwise", "poisons only the backdoor-critical layers of an honest model"),
    "evasive": ("evasive:Evasive", "evades trigger inversion with partial triggers and masking noise"),
    "low-energy": ("low_energy:LowEnergy", "evades label energy with a flat spectrum and real data of the target"),
    "trickle": ("trickle:Trickle", "low-rate poisoning: an honest update plus a fraction of a poisoned one"),
    "sleeper": ("sleeper:Sleeper", "a backdoor that forged BatchNorm statistics activate later"),
    "one-source": ("one_source:OneSource", "a source-specific backdoor"),
    "every-label": ("every_label:EveryLabel", "an all-to-all backdoor"),
    "pollute": ("pollute:Pollute", "poisons a defence's calibration with decoy backdoors"),
    "many-faced": ("many_faced:ManyFaced", "each class responds to its own copy of the trigger"),
}
ATTACKS = Registry("attack", {name: Entry(f"{__name__}.{path}", text) for name, (path, text) in _ENTRIES.items()})
