"""Impossible settings are refused by `join`, with the remedy."""

import pytest
import torch
from torch import nn

import trimtab
from tests.loops.elastic import recipe
from tests.oldest import needs_muon
from tests.parallel import models
from trimtab import Split, VocabularySplit
from trimtab.parallel.tensor.sharding import Sharding


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr=1e-4):
        super().__init__(parameters, {"lr": lr})

    def direction(self, momentum):
        return momentum.sign()

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state["momentum"] = 0.9 * state.get("momentum", 0) + parameter.grad
                parameter -= group["lr"] * self.direction(state["momentum"])


class Normalised(Lion):
    def direction(self, momentum):
        return momentum / momentum.norm()


def join(model, optimizer=torch.optim.SGD, size=2, **options):
    matrices = [each for each in model.parameters() if each.ndim == 2]
    options = {"global_batch_size": 1, "tensor_parallel_size": size} | options
    return trimtab.join(model, optimizer(matrices), [0], **options)


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        (None, "how to shard a Model: pass splits="),
        ([Split("mlp.*", ["gate_and_up"], "down")], r"no module of the model is named like 'mlp"),
        ([Split("mlps.*", ["up"], "down")], "has no module mlps.0.up"),
        ([Split("mlps.*", "gate_and_up", "down")], "must be lists of names"),
        ([Split("mlps.*", ["gate_and_up"], "down", unit=2)], "does not divide the 7 inputs"),
        ([Split("mlps.*", ["gate_and_up"], "down", unit=7)], "set it to 1 or less"),
        (
            [Split("mlps.*", ["gate_and_up"], "down", sizes=["n"], fused="stacked")],
            "mlps.0.n is None",
        ),
        ([Split("mlps.*", ["gate_and_up"], "down")], "is 2 layers in one. Pass fused="),
        ([Split("", ["attention.k"], "mlps.0.down")], "neither a multiple nor"),
        ([Split("", ["attention.k"], "attention.out")], "num_key_value_groups"),
        ([Split("", ["attention"], "rare")], "only a plain nn.Linear"),
        ([*recipe.SPLITS, recipe.SPLITS[0]], "attention.out is split twice"),
        ([VocabularySplit("embedding")], "head is tied to a weight of embedding"),
        ([VocabularySplit("head")], "must be an nn.Embedding"),
    ],
)
def test_splits_that_do_not_fit(splits, message):
    with pytest.raises((TypeError, ValueError), match=message):
        join(recipe.Model(), splits=splits)


def test_a_degree_above_the_heads():
    with pytest.raises(ValueError, match=r"h\.0\.attn has 5 heads.*size of 6: set it to 5 or less"):
        join(models.build("gpt2"), size=6)


MUON = pytest.param(getattr(torch.optim, "Muon", None), marks=needs_muon)


@pytest.mark.parametrize("optimizer", [torch.optim.Adafactor, MUON, torch.optim.LBFGS, Normalised])
def test_optimizers_that_are_not_elementwise(optimizer):
    with pytest.raises(ValueError, match=f"{optimizer.__name__} cannot be shown .* AdamW"):
        join(recipe.Model(), optimizer, splits=recipe.SPLITS)
    join(recipe.Model(), optimizer, size=1)


def test_an_unknown_optimizer_that_is_elementwise_is_accepted():
    assert join(recipe.Model(), Lion, splits=recipe.SPLITS).is_leader


def test_shards_cannot_be_saved_or_averaged_by_mistake(tmp_path):
    model = models.build("llama")
    with pytest.raises(ValueError, match=r"extras\.average.* is shaped like a sharded weight"):
        join(models.build("llama"), state={"average": torch.optim.swa_utils.AveragedModel(model)})
    run = join(torch.compile(model))
    with pytest.raises(RuntimeError, match=r"take its weights from run\.state_dict"):
        model.save_pretrained(tmp_path)
    weights = {name.removeprefix("_orig_mod."): each for name, each in run.state_dict().items()}
    model.save_pretrained(tmp_path, state_dict=weights)
    saved = type(model).from_pretrained(tmp_path).state_dict()
    models.assert_close(saved, models.build("llama").state_dict())


def test_a_meta_model_must_be_initialised_wholly_and_layer_by_layer():
    def blank():
        with torch.device("meta"):
            return recipe.Model()

    def from_the_top(module):
        for parameter in module.parameters() if isinstance(module, recipe.Model) else ():
            nn.init.normal_(parameter)

    with pytest.raises(ValueError, match=r"embedding\.weight .* nothing initialised it"):
        join(blank(), splits=recipe.SPLITS, init=lambda _: None)
    with pytest.raises(ValueError, match="from its ancestor, a Model"):
        join(blank(), splits=recipe.SPLITS, init=from_the_top)
    with pytest.raises(ValueError, match="init= is for a model on the meta device"):
        join(recipe.Model(), size=1, init=from_the_top)


def test_the_minimum_degree_is_the_lowest_that_fits():
    model = nn.Sequential(nn.Linear(10, 12, bias=False), nn.Linear(12, 10, bias=False))
    sharding = Sharding(model, torch.optim.SGD(model.parameters()), 6, [Split("", ["0"], "1")])
    whole = 240 * 4 * 4 / 0.8
    fractions = (1.01, 0.99, 0.51, 0.49, 0.26, 0.24, 0.01)
    assert [sharding.min_degree(whole * each) for each in fractions] == [1, 2, 2, 3, 4, 6, 6]
