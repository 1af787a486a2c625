import pytest

from fedward import FedwardError
from fedward.lab.experiment_file import PRESETS, parse_factors, parse_value, read_experiment

PLAIN = 'rounds = 12\n\n[data]\nalpha = 0.25\n\n[attack]\ntrigger = "patch"\n'


@pytest.fixture
def read(tmp_path):
    def read(content, *changes):
        (tmp_path / "mine.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_experiment(tmp_path / "mine.toml", changes)

    return read


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_parses_and_round_trips(name):
    experiment = read_experiment(name)
    assert experiment.with_overrides({}) == experiment


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.upper(),
        PLAIN.replace("12", '"12"').replace("0.25", '"0.25"'),
        'rounds=12.0\ndata.alpha=2.5e-1\nattack={trigger=" Patch"}',
    ],
)
def test_file_encodings_are_equivalent(read, text):
    experiment = read(text)
    assert (experiment.rounds, experiment.data.alpha, experiment.attack.trigger) == (12, 0.25, "patch")


def test_overrides_precede_file_and_file_precedes_base(read, tmp_path):
    (tmp_path / "base.toml").write_text("seed = 4\nrounds = 1\n[data]\nflip = true\ncrop = 2\n")
    experiment = read('extends = "base.toml"\n' + PLAIN, "data.alpha=iid", "data.crop=null")
    data = experiment.data
    assert (experiment.seed, experiment.rounds, data.flip, data.alpha, data.crop) == (4, 12, True, "iid", 0)


def test_relative_path_resolves_against_file_directory(read, tmp_path):
    (tmp_path / "photos").mkdir()
    experiment = read('data.path = "photos"\ndefence.ood = "mnist"')
    assert (experiment.data.path, experiment.defence.options) == (tmp_path / "photos", {"ood": "mnist"})


def test_dotted_plugin_name_can_have_table(read):
    experiment = read('[defences."MyLab.guards:Mine"]\nlimit = 2', "defences.MyLab.guards:Mine.Depth=3")
    assert experiment.defences == {"MyLab.guards:Mine": {"limit": 2, "depth": 3}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no settings"),
        ("rounds = ", "not valid TOML"),
        ("rounds = " + "9" * 5000, "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 2**21, "over the limit"),
        (PLAIN.encode("utf-16"), "UTF-8"),
        ("rounds = 1\nROUNDS = 2", "twice"),
        ('extends = "mine.toml"', "extends itself"),
        ('extends = "tinny"', "did you mean 'tiny'"),
        ("round = 3", "did you mean 'rounds'"),
        ("[clients]\nper-round = 3", "did you mean 'clients.per_round'"),
        ("[defences.indicater]\nlr = 1", "did you mean 'indicator'"),
        ('defence.name = "argus"', "unknown federated defence"),
        ("rounds = true", "rounds: give a number"),
        ("training.lr = nan", "training.lr"),
        ("data.alpha = 0", "above 0"),
        ("clients.per_round = 101", "only 100"),
        ("attack.start = 5\nattack.stop = 4", "comes before"),
        ("graph.degree = 4", "mode = 'peers'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_is_rejected_with_cause(read, content, message):
    with pytest.raises(FedwardError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3), ("1e-3", 0.001), (".5", 0.5), ("False", False), ("null", None), ("[1, 2]", [1, 2]),
        (" a+b ", "a+b"), ('"3"', "3"), ("2024-01-02", "2024-01-02"), (r"C:\new", r"C:\new"),
    ],
)  # fmt: skip
def test_parse_value(text, value):
    assert (parse_value(text), type(parse_value(text))) == (value, type(value))


def test_parse_factors():
    factors = parse_factors(["data.alpha=0.1, iid,", "training.milestones=[1,2],[3]", "Data.Alpha=5"])
    assert factors == {"data.alpha": [0.1, "iid", 5], "training.milestones": [[1, 2], [3]]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (""""Sorry, I can't.", No, 'a, b' """, ["Sorry, I can't.", "No", "a, b"]),
        ("don't,won't", ["don't", "won't"]),
        ("{age=1, size=2},{age=3}", [{"age": 1, "size": 2}, {"age": 3}]),
    ],
)
def test_comma_in_quotes_or_braces_does_not_split_a_factor(text, expected):
    assert parse_factors([f"key={text}"]) == {"key": expected}
