"""Values reach a `_target_` as they stand in the resolved config."""

import pytest

from trainer import UsageError
from trainer.config.instantiate import instantiate


@pytest.mark.parametrize("text", ["${HOME}/a", "???", "\\${a}", "é ${"])
def test_text_that_looks_like_hydras_grammar_stays_text(text):
    assert instantiate({"_target_": "builtins.dict", "a": text, "b": [{"c": text}]}, "x") == {
        "a": text,
        "b": [{"c": text}],
    }


def test_nested_values_are_plain_whatever_the_node_asks_for():
    built = instantiate({"_target_": "builtins.dict", "_convert_": "none", "a": [1, {"b": 2}]}, "x")
    assert (type(built["a"]), type(built["a"][1])) == (list, dict)


def test_a_nested_targets_mistake_is_named_by_its_key_and_its_own_error_passes_through():
    with pytest.raises(UsageError, match=r"Unknown key x\.a\.0\.widht.*Did you mean width"):
        instantiate({"_target_": "builtins.dict", "a": [{"_target_": "toys.Net", "widht": 3}]}, "x")
    with pytest.raises(ValueError, match="my model is broken") as raised:
        instantiate({"_target_": "builtins.dict", "a": {"_target_": "toys.Net", "fail_on_rank": 0}}, "x")
    assert raised.value.__context__ is None


def test_any_callable_is_a_target_and_its_own_positional_arguments_follow_ours():
    assert instantiate({"_target_": "operator.itemgetter", "_args_": [1]}, "x", 0)("ab") == ("a", "b")
