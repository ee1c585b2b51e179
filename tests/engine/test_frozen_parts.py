import pytest
from helpers import fit
from research import Backboned

ON_POINTS = ["data=points", "task=classification"]


@pytest.mark.parametrize(
    ("freeze", "rule"),
    [
        (lambda model: model.eval().backbone.requires_grad_(False), None),
        (lambda model: model.backbone.requires_grad_(False), None),
        (lambda model: None, "frozen:true"),
        (lambda model: None, "lr:0"),
        (lambda model: [layer.eval() for layer in model.backbone[1:]], None),
        (lambda model: setattr(model, "use_gradients", False) or model.backbone.eval(), None),
    ],
)
def test_a_frozen_part_keeps_its_statistics_however_it_was_frozen(freeze, rule, capsys):
    freeze(model := Backboned())
    fit("run", *ON_POINTS, *([f"param_groups.rules=[{{match:'backbone.*',{rule}}}]"] if rule else []), model=model)
    assert [int(layer.num_batches_tracked) for layer in (*model.backbone[1:], model.norm)] == [0, 0, 12]
    assert "2 frozen norm layer(s)" in capsys.readouterr().out


def test_a_pretrained_part_that_comes_in_eval_mode_and_is_trained_does_move():
    (model := Backboned()).backbone.eval()
    fit("run", *ON_POINTS, model=model)
    assert model.backbone[1].num_batches_tracked == 12
