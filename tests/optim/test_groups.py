import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from trainer.optim import GMuon
from trainer.optim.groups import param_groups
from trainer.storage import migrate


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(4, 8))
        self.words = nn.Embedding(10, 8)
        self.encoder = nn.Sequential(nn.Conv1d(8, 8, 3), nn.Linear(8, 8))
        self.norm = nn.LayerNorm(8, bias=False)
        self.out = nn.Linear(8, 10, bias=False)


class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))
        self.projection = nn.Linear(8, 8, bias=False)


def groups_of(model, task=None, **keys):
    return {g["name"]: g for g in param_groups(model, task, **{"lr": 1.0, "weight_decay": 0.1, **keys})}


def names_of(model, task=None, **keys):
    return {name: group["param_names"] for name, group in groups_of(model, task, **keys).items()}


def rates_of(model, **keys):
    return {name: (g["lr"], g.get("weight_decay")) for name, g in groups_of(model, **keys).items()}


def test_norms_biases_and_scalars_are_exempt():
    assert names_of(Net(), Task()) == {
        "decay": [
            *("positions", "words.weight", "encoder.0.weight", "encoder.1.weight", "out.weight"),
            "task.projection.weight",
        ],
        "no_decay": ["encoder.0.bias", "encoder.1.bias", "norm.weight", "task.temperature"],
    }
    assert rates_of(Net()) == {"decay": (1.0, 0.1), "no_decay": (1.0, 0.0)}
    assert rates_of(Net(), no_decay=False) == {"decay": (1.0, 0.1)}
    assert groups_of(Net(), weight_decay=None)["decay"].keys() == {"name", "params", "param_names", "lr"}


def test_the_model_names_exemptions_also_when_wrapped():
    model = Net()
    model.no_weight_decay = lambda: {"positions"}
    model.no_weight_decay_keywords = lambda: {"coder"}
    model.norm.bias = nn.Parameter(torch.zeros(2, 4))
    assert names_of(model)["decay"] == ["words.weight", "out.weight"]
    assert names_of(nn.Sequential(model))["decay"] == ["0.words.weight", "0.out.weight"]
    assert names_of(nn.DataParallel(model)) == names_of(model)
    assert names_of(model, matrices="hidden")["muon_no_decay"] == ["encoder.0.weight", "encoder.1.weight"]


def test_hidden_leaves_out_embeddings_and_the_head_of_the_model():
    names = names_of(Net(), Task(), matrices="hidden")
    assert names["muon"] == ["encoder.0.weight", "encoder.1.weight", "task.projection.weight"]
    assert names["adam"] == ["positions", "words.weight", "out.weight"]
    assert names_of(Net(), matrices="all_2d")["adam"] == ["encoder.0.weight"]


@pytest.mark.parametrize("method", ["get_output_embeddings", "get_classifier"])
def test_a_model_can_name_its_head(method):
    model = Net()
    model.get_output_embeddings = lambda: None
    setattr(model, method, lambda: model.encoder[1])
    assert names_of(model, matrices="hidden")["muon"] == ["encoder.0.weight", "out.weight"]


def test_tied_weights_appear_once_avoid_muon_and_match_under_any_name():
    model = Net()
    model.encoder[1].weight = model.out.weight = model.words.weight
    names = names_of(model, matrices="hidden")
    assert (names["muon"], names["adam"]) == (["encoder.0.weight"], ["positions", "words.weight"])
    assert names_of(model, rules=[{"name": "tied", "match": "out.*"}])["tied"] == ["words.weight"]


class Gated(nn.Module):
    """A parametrization with a layer of its own."""

    def __init__(self, weight):
        super().__init__()
        self.gate = nn.Linear(weight.shape[-1], weight.shape[-1])

    def forward(self, weight):
        return weight * self.gate(weight).sigmoid()


# How to apply it, and the name that the matrix then has.
PARAMETRIZATIONS = {
    "weight_norm": (parametrizations.weight_norm, "parametrizations.weight.original1"),
    "old weight_norm": (nn.utils.weight_norm, "weight_v"),
    "spectral_norm": (parametrizations.spectral_norm, "parametrizations.weight.original"),
    "old spectral_norm": (nn.utils.spectral_norm, "weight_orig"),
    "orthogonal": (parametrizations.orthogonal, "parametrizations.weight.original"),
    "pruned": (lambda layer: prune.identity(layer, "weight"), "weight_orig"),
    "own": (
        lambda layer: parametrize.register_parametrization(layer, "weight", Gated(layer.weight)),
        "parametrizations.weight.original",
    ),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize("kind", PARAMETRIZATIONS)
def test_a_parametrized_layer_keeps_its_role(kind):
    apply, matrix = PARAMETRIZATIONS[kind]
    model = Net()
    model.encoder.append(nn.Linear(8, 8))
    for layer in (*model.encoder, model.words, model.out):
        apply(layer)
    model.no_weight_decay = lambda: {"encoder.2.weight"}
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    names = names_of(model, matrices="hidden")
    assert [name for name in names["muon"] if "gate" not in name] == [f"encoder.0.{matrix}", f"encoder.1.{matrix}"]
    assert names["muon_no_decay"] == [f"encoder.2.{matrix}"]
    assert {f"words.{matrix}", f"out.{matrix}"} <= set(names["adam"])
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_parametrized_matrix_tied_to_an_embedding_avoids_muon():
    model = Net()
    model.encoder[1].weight = model.words.weight
    parametrizations.spectral_norm(model.words)
    assert names_of(model, matrices="hidden")["muon"] == ["encoder.0.weight"]


def test_state_that_was_saved_with_other_groups_loads_and_keeps_them():
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 2))
    groups = param_groups(model, lr=1.0, weight_decay=0.1, matrices="hidden")
    muon, adam, exempt = ({**group} for group in groups)
    for key in ("params", "param_names"):
        adam[key] = [*muon[key], *adam[key]]
    before = GMuon([adam, exempt])
    model(torch.ones(4)).sum().backward()
    before.step()
    saved = before.state_dict()
    resumed = GMuon(migrate.param_groups(groups, saved["param_groups"]))
    resumed.load_state_dict(saved)
    assert [(g["name"], g["params"]) for g in resumed.param_groups] == [
        (g["name"], g["params"]) for g in (adam, exempt)
    ]
    for p in model.parameters():
        torch.testing.assert_close(resumed.state[p], before.state[p], atol=0, rtol=0)
    assert migrate.param_groups(groups, GMuon(model).state_dict()["param_groups"]) is groups


def test_rules_combine_with_the_split_and_the_exemptions():
    rules = [
        {"name": "last", "match": "encoder.1.weight", "lr": 7, "lr_scale": None, "frozen": None},
        {"name": "encoder", "match": "encoder.*", "lr_scale": 0.5, "weight_decay": 0.3},
        {"match": "norm.*", "weight_decay": 0.2},
    ]
    assert rates_of(Net(), rules=rules, matrices="hidden", adamw_lr=0.1) == {
        "adam": (0.1, 0.1),
        "last": (7, 0.1),
        "encoder_muon": (0.5, 0.3),
        "encoder_adam_no_decay": (0.05, 0.0),
        "rule_2": (0.1, 0.2),
    }


def test_a_rule_corrects_the_algorithm():
    model = Net()
    model.out = nn.Linear(8, 10)
    rules = [
        {"name": "out", "match": "out.*", "algorithm": "muon"},
        {"name": "encoder", "match": "encoder.*", "algorithm": "adam", "weight_decay": 0},
    ]
    algorithms = {n: g["algorithm"] for n, g in groups_of(model, rules=rules, matrices="hidden").items()}
    assert [name for name in algorithms if algorithms[name] == "muon"] == ["out_muon"]
    assert algorithms["out_adam_no_decay"] == algorithms["encoder"] == "adam"


def test_frozen_parameters_are_in_no_group():
    model = Net()
    model.positions.requires_grad_(False)
    names = names_of(model, rules=[{"match": "encoder.*", "frozen": True}])
    assert names == {"decay": ["words.weight", "out.weight"], "no_decay": ["norm.weight"]}
    assert not any(p.requires_grad for p in model.encoder.parameters())


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([{"match": "encoder"}], r"matches no parameter. Did you mean encoder\.\*\?"),
        ([{"match": "encodr.*"}], r"Did you mean encoder\.\*\?"),
        ([{"match": "zzz"}], "The names begin: positions, words.weight"),
        ([{"match": "enc*", "frozen": True}, {"match": "encoder.0.*"}], r"rules\[1\].*before .*'enc\*'"),
        ([{"match": "positions", "lr": 1}], "the model has frozen"),
        ([{"match": "out.*", "algorithm": "muon"}], "this optimizer has only one"),
        ([{"match": "out.*", "algorithm": "adamw"}], "algorithm is 'adamw'"),
        ([{"match": "out.*", "lr": 1, "lr_scale": 2}], "both lr"),
        ([{"match": "out.*", "lr": -1}], r"rules\[0\].lr is -1"),
        ([{"match": "out.*", "lr": 1, "frozen": True}], "lr would have no effect"),
        ([{"match": "out.*", "lr_scal": 1}], "Did you mean lr_scale"),
        ([{"match": "out.*", "name": "decay"}], "Two groups are named decay"),
        ([{"lr": 1}], "needs a pattern"),
        ([{"match": "*", "frozen": True}], "nothing to train"),
    ],
)
def test_a_bad_rule_is_explained_and_freezes_nothing(rules, message):
    model = Net()
    model.positions.requires_grad_(False)
    with pytest.raises(ValueError, match=message):
        groups_of(model, rules=rules)
    assert sum(not p.requires_grad for p in model.parameters()) == 1


def test_muon_for_vectors_alone_is_refused():
    with pytest.raises(ValueError, match="matches no matrix"):
        groups_of(Net(), rules=[{"match": "norm.*", "algorithm": "muon"}], matrices="hidden")


def test_a_lazy_layer_is_refused():
    with pytest.raises(ValueError, match="weight has no shape yet"):
        groups_of(nn.LazyLinear(3))


def test_any_optimizer_takes_the_groups_and_muon_keeps_their_rates():
    torch.optim.RMSprop(param_groups(Net(), lr=0.1, weight_decay=None))
    groups = param_groups(Net(), lr=0.1, weight_decay=0, matrices="hidden", rules=[{"match": "out.*", "lr": 3}])
    assert [group["lr"] for group in GMuon(groups, lr=9, adamw_lr=9).param_groups] == [0.1, 0.1, 0.1, 3]
