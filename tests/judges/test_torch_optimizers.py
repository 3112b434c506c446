"""An optimizer resumes exactly, or is refused before anything changes."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import tensor_io
from filesystems import errors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
NAMES = ["query", "key", "value"]
with_names = pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has no param_names")


def model_of(order=NAMES, dtype=None):
    return torch.nn.ModuleDict({name: torch.nn.Linear(3, 3, dtype=dtype) for name in order})


def training(order=NAMES, parameters=torch.nn.Module.parameters, kind=torch.optim.Adam, dtype=None):
    model = model_of(order, dtype)
    return {"optimizer": kind(parameters(model)), "model": model}


def trained(state, steps=2):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        flow = torch.ones(3, dtype=next(state["model"].parameters()).dtype)
        for name in sorted(state["model"]):
            flow = state["model"][name](flow).tanh()
        flow.sum().backward()
        state["optimizer"].step()
        if "scheduler" in state:
            state["scheduler"].step()
    return state


def assert_goes_on_alike(resumed, saved):
    after = [trained(each, 3)["model"].state_dict() for each in (resumed, saved)]
    torch.testing.assert_close(dict(after[0]), dict(after[1]), rtol=0, atol=0)


def by_torch(state, path):
    torch.save({name: each.state_dict() for name, each in state.items()}, path)


def by_name_in_dcp(state, path):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=path)


def converted(state, path):
    tensor_io.save(f"{path}-first", state)
    tensor_io.convert(f"{path}-first", path, format="safetensors")


def out_of_a_subtree(state, path):
    tensor_io.save(f"{path}-first", {"generator": state, "critic": training()})
    tensor_io.convert(f"{path}-first", path, subtree="generator")


def renamed_in_place(state, path):
    tensor_io.save(path, {"optimizer": state["optimizer"], "net": state["model"]})
    tensor_io.convert(path, path, rename=lambda name: name.replace("net/", "model/"))


@pytest.mark.parametrize(
    ("save", "parameters"),
    [
        (lambda state, path: tensor_io.save(path, state), torch.nn.Module.parameters),
        (
            lambda state, path: tensor_io.save(path, state | {"model": state["model"].state_dict()}),
            torch.nn.Module.parameters,
        ),
        (by_name_in_dcp, torch.nn.Module.parameters),
        (converted, torch.nn.Module.parameters),
        (out_of_a_subtree, torch.nn.Module.parameters),
        (renamed_in_place, torch.nn.Module.parameters),
        pytest.param(by_torch, torch.nn.Module.named_parameters, marks=with_names),
    ],
)
def test_reordered_parameters_keep_their_own_moments(tmp_path, save, parameters):
    save(saved := trained(training(parameters=parameters)), tmp_path / "c")
    tensor_io.load(tmp_path / "c", into=(resumed := training(NAMES[::-1])))
    assert_goes_on_alike(resumed, saved)


@with_names
def test_param_names_do_without_the_module(tmp_path):
    by_torch(saved := trained(training(NAMES, torch.nn.Module.named_parameters)), tmp_path / "c")
    resumed = training(NAMES[::-1], torch.nn.Module.named_parameters)
    for name, each in resumed.items():
        tensor_io.load(tmp_path / "c", subtree=name, into=each)
    assert resumed["optimizer"].param_groups[0]["param_names"][0] == "value.weight"
    assert_goes_on_alike(resumed, saved)


def test_moments_follow_a_rename_that_swaps_names(tmp_path):
    tensor_io.save(tmp_path / "c", saved := trained(training()))
    swaps = {f"model/{a}.{end}": f"model/{b}.{end}" for a, b in (NAMES[:2], NAMES[1::-1]) for end in ("weight", "bias")}
    tensor_io.load(tmp_path / "c", into=(resumed := training()), rename=swaps)
    new, old = (
        each["optimizer"].state[each["model"][name].weight] for each, name in ((resumed, "key"), (saved, "query"))
    )
    torch.testing.assert_close(new, old)


@pytest.mark.parametrize("save", [by_torch, lambda state, path: dcp.save(state, checkpoint_id=path)])
def test_what_is_stored_by_position_resumes_with_its_scheduler(tmp_path, save):
    def scheduled():
        state = training()
        return state | {"scheduler": torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [3, 4])}

    save(saved := trained(scheduled()), tmp_path / "c")
    tensor_io.load(tmp_path / "c", into=(resumed := scheduled()))
    assert sorted(resumed["scheduler"].milestones.elements()) == [3, 4]
    assert_goes_on_alike(resumed, saved)


def test_without_into_it_is_torchs_own_state(tmp_path):
    tensor_io.save(tmp_path / "c", saved := trained(training()))
    loaded, own = tensor_io.load(tmp_path / "c", framework="torch")["optimizer"], saved["optimizer"].state_dict()
    assert type(loaded) is dict and loaded["param_groups"] == own["param_groups"]
    torch.testing.assert_close(loaded["state"], own["state"])


def in_groups(*groups):
    return lambda model: [
        {"params": [each for name in names for each in model[name].parameters()], "lr": rate} for names, rate in groups
    ]


class Copying(torch.nn.ModuleDict):
    def state_dict(self, *given, **options):
        return copy.deepcopy(super().state_dict(*given, **options))


def around(model):
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


@pytest.mark.parametrize("way", ["lazy", "copying", "in two steps", "alias"])
def test_parameters_that_are_not_filled_in_place_keep_their_moments(tmp_path, way):
    kind = Copying if way == "copying" else torch.nn.ModuleDict
    saved = trained(around(kind(model_of())))
    tensor_io.save(tmp_path / "c", {"alias": saved["model"]["key"]} | saved if way == "alias" else saved)
    layers = {name: torch.nn.LazyLinear(3) for name in NAMES[::-1]} if way == "lazy" else model_of(NAMES[::-1])
    resumed = around(kind(layers))
    for part in ("model", "optimizer") if way == "in two steps" else (("model", "optimizer"),):
        tensor_io.load(tmp_path / "c", into=resumed, names=None if way in ("lazy", "copying") else starting_with(part))
    assert_goes_on_alike(resumed, saved)


def starting_with(start):
    return lambda name: name.startswith(start)


@pytest.mark.parametrize("is_an_item_too", [False, True])
def test_a_parameter_that_is_an_attribute_stays_its_optimizers(tmp_path, is_an_item_too):
    def made(value):
        temperature = torch.nn.Parameter(torch.full([2], value), requires_grad=is_an_item_too)
        state = type("State", (dict,), {})({"temperature": temperature} if is_an_item_too else {})
        state["optimizer"], state.temperature = torch.optim.Adam([temperature]), temperature
        return state

    tensor_io.save(tmp_path / "c", made(1.0))
    loaded = tensor_io.load(tmp_path / "c", into=made(0.0))
    assert loaded.temperature is loaded["optimizer"].param_groups[0]["params"][0] and loaded.temperature.all()


def test_a_trained_tensor_that_is_an_attribute_stays_its_optimizers(tmp_path):
    def made(value):
        state = type("State", (dict,), {})()
        state.log_alpha = torch.full([2], value, requires_grad=True)
        state["optimizer"] = torch.optim.Adam([state.log_alpha])
        return state

    tensor_io.save(tmp_path / "c", made(1.0))
    loaded = tensor_io.load(tmp_path / "c", into=made(0.0))
    assert loaded.log_alpha is loaded["optimizer"].param_groups[0]["params"][0] and loaded.log_alpha.all()


def test_an_attribute_that_is_a_view_of_numpys_memory_stays_so(tmp_path):
    def made(value):
        state = type("State", (dict,), {})(replay=torch.full([2, 3], value).numpy().copy())
        state.rewards = torch.from_numpy(state["replay"][:, 2])
        return state

    tensor_io.save(tmp_path / "c", made(1.0))
    loaded = tensor_io.load(tmp_path / "c", into=made(0.0))
    loaded.rewards[0] = 5
    assert loaded["replay"][:, 2].tolist() == [5, 1]


def test_an_unstored_attribute_is_missed_unless_it_is_a_part_of_what_is_stored(tmp_path):
    tensor_io.save(tmp_path / "c", saved := trained(training()))
    state = type("State", (dict,), {})(training())
    state.query, state.weights, state.adam = state["model"].query, [*state["model"].parameters()], state["optimizer"]
    assert_goes_on_alike(tensor_io.load(tmp_path / "c", into=state), saved)
    state.head = torch.nn.Linear(3, 3)
    with pytest.raises(errors.InvalidArgumentError, match=r"missing.*__dict__/head/weight"):
        tensor_io.load(tmp_path / "c", into=state)


def test_an_average_mixes_no_two_parameters_moments(tmp_path):
    tensor_io.save(tmp_path / "a", trained(training()))
    tensor_io.save(tmp_path / "b", trained(training(NAMES[::-1])))
    with pytest.raises(errors.InvalidArgumentError, match="'optimizer' for its parameters in another order"):
        tensor_io.average([tmp_path / "a", tmp_path / "b"], tmp_path / "c")
    assert tensor_io.average([tmp_path / "a", tmp_path / "b"], tmp_path / "c", subtree="model").written


@with_names
def test_nor_those_that_only_param_names_tell_apart(tmp_path):
    for name, order in (("a", NAMES), ("b", NAMES[::-1])):
        by_torch(trained(training(order, torch.nn.Module.named_parameters)), tmp_path / name)
    with pytest.raises(errors.InvalidArgumentError, match="'optimizer' with its param_names in another order"):
        tensor_io.average([tmp_path / "a", tmp_path / "b"], tmp_path / "c")


def test_a_new_layer_gets_no_other_layers_moments(tmp_path):
    tensor_io.save(tmp_path / "c", trained(training()))
    with pytest.warns(tensor_io.CheckpointWarning, match="has none for 'new.weight'"):
        resumed = tensor_io.load(tmp_path / "c", into=training(["new", *NAMES[1:]]), strict=False)
    assert not resumed["optimizer"].state


@with_names
def test_param_names_may_be_each_layers_own(tmp_path):
    def by_layer(model):
        return [{"params": layer.named_parameters()} for layer in model.values()]

    by_torch(saved := trained(training(parameters=by_layer)), tmp_path / "c")
    assert_goes_on_alike(tensor_io.load(tmp_path / "c", into=training(parameters=by_layer)), saved)


@pytest.mark.parametrize("subtree", [None, "optimizer"])
def test_state_that_a_conversion_has_narrowed_widens_again(tmp_path, subtree):
    tensor_io.save(tmp_path / "c", trained(training()))
    tensor_io.convert(tmp_path / "c", tmp_path / "half", dtype="bfloat16")
    resumed = training()
    tensor_io.load(tmp_path / "half", subtree=subtree, into=resumed.get(subtree, resumed), cast=True)
    assert {each["exp_avg"].dtype for each in trained(resumed)["optimizer"].state.values()} == {torch.float32}


def with_scheduler(state):
    return state | {"scheduler": torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ([(["query"], 0.1)], [(["value"], 0.1)], "other parameters.*value.weight"),
        ([(["query"], 0.1)], [(["query", "key"], 0.1)], "other parameters.*key.weight"),
        ([(["query"], 0.1), (["key"], 0.2)], [(["key"], 0.2), (["query"], 0.1)], "in the same order"),
        ([(["query"], 0.1), (["key"], 0.2)], [(["query", "key"], 0.1)], "2 parameter groups"),
    ],
)
def test_another_optimizer_is_refused_before_anything_changes(tmp_path, old, new, cause):
    tensor_io.save(tmp_path / "c", saved := trained(with_scheduler(training(parameters=in_groups(*old)))))
    resumed = with_scheduler(training(parameters=in_groups(*new)))
    before = copy.deepcopy(resumed["model"].state_dict())
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        tensor_io.load(tmp_path / "c", into=resumed)
    torch.testing.assert_close(resumed["model"].state_dict(), before)
    with pytest.warns(tensor_io.CheckpointWarning, match=cause):
        tensor_io.load(tmp_path / "c", into=resumed, strict=False)
    torch.testing.assert_close(resumed["model"].state_dict(), saved["model"].state_dict())
    assert not resumed["optimizer"].state


@pytest.mark.parametrize("save", [lambda state, path: tensor_io.save(path, state), by_torch])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.RMSprop])
def test_shapes_are_checked(tmp_path, save, kind):
    save({"optimizer": trained(training(kind=kind))["optimizer"]}, tmp_path / "c")
    tensor_io.load(tmp_path / "c", into={"optimizer": training(kind=kind)["optimizer"]})
    wider = torch.nn.Sequential(*(torch.nn.Linear(3, 4) for _ in NAMES))
    with pytest.raises(errors.InvalidArgumentError, match="with shape"):
        tensor_io.load(tmp_path / "c", into={"optimizer": kind(wider.parameters())})


class Mixed(torch.optim.Optimizer):
    """With master weights, 8-bit codes, a list of factors and a word."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            slots = self.state[each]
            each.copy_(slots.setdefault("master", each.float()).sub_(each.grad.float(), alpha=1e-4))
            slots.update(codes=torch.full([7], 255, dtype=torch.uint8), factors=[torch.full([2], 1 / 3)], mode="fast")


@pytest.mark.parametrize("save", [lambda state, path: tensor_io.save(path, state), by_torch])
@pytest.mark.parametrize("kind", [Mixed, torch.optim.NAdam])
def test_state_keeps_its_types_beside_bfloat16_parameters(tmp_path, save, kind):
    save(saved := trained(training(kind=kind, dtype=torch.bfloat16)), tmp_path / "c")
    tensor_io.load(tmp_path / "c", into=(resumed := training(kind=kind, dtype=torch.bfloat16)))
    new, old = (dict(each["optimizer"].state[each["model"]["key"].bias]) for each in (resumed, saved))
    assert new.pop("mode", None) == old.pop("mode", None)
    torch.testing.assert_close(new, old, rtol=0, atol=0)


def test_moments_follow_parameters_that_are_cast_only_if_that_is_asked_for(tmp_path):
    tensor_io.save(tmp_path / "c", trained(training()))
    resumed = training(dtype=torch.bfloat16)
    with pytest.raises(errors.InvalidArgumentError, match="cast=True"):
        tensor_io.load(tmp_path / "c", subtree="optimizer", into=resumed["optimizer"])
    with pytest.warns(tensor_io.CheckpointWarning, match="cast to bfloat16"):
        tensor_io.load(tmp_path / "c", into=resumed, cast=True)
    assert {each["exp_avg"].dtype for each in trained(resumed)["optimizer"].state.values()} == {torch.bfloat16}


def tied_training():
    model = model_of()
    model["value"].weight = model["query"].weight
    return {"optimizer": torch.optim.Adam(model.parameters()), "model": model}


@pytest.mark.parametrize(("saved", "resumed"), [(tied_training, training), (training, tied_training)])
def test_an_optimizer_is_refused_if_its_parameters_are_tied_otherwise(tmp_path, saved, resumed):
    tensor_io.save(tmp_path / "c", trained(saved()))
    state = resumed()
    before = copy.deepcopy(state["model"].state_dict())
    with pytest.raises(errors.InvalidArgumentError, match="other parameters.*tie and freeze as before"):
        tensor_io.load(tmp_path / "c", into=state)
    torch.testing.assert_close(state["model"].state_dict(), before, rtol=0, atol=0)
    assert not state["optimizer"].state
