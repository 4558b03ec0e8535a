"""`cg.capturable`, apart from any wrapper."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from programs import DEVICE, ON_GPU, WIDTH, assert_same_bits, batches, convnet, mlp, randn
from torch import nn, optim
from torch.optim import lr_scheduler
from training_programs import KINDS, fit, images, loss_of, sgd

import torch_cudagraph_ext as cg


def make(kind, model):
    options = {"momentum": 0.9} if kind in ("SGD", "RMSprop") else {}
    return getattr(optim, kind)(model.parameters(), lr=0.01, **options)


def assert_capturable(optimizer):
    for group in optimizer.param_groups:
        rate = group["lr"]
        assert (rate.device.type, rate.dtype, rate.shape) == (DEVICE, torch.float32, ())
        assert group.get("fused", True)
        assert group.get("capturable", True) or not ON_GPU
    for state in optimizer.state.values():
        assert all(value.device.type == DEVICE for value in state.values())


def tensors_of(optimizer):
    rates = [group["lr"] for group in optimizer.param_groups]
    return rates + [value for state in optimizer.state.values() for value in state.values()]


def model_of(optimizer):
    """The `mlp` whose parameters a copied optimizer holds."""
    model = mlp()
    params = optimizer.param_groups[0]["params"]
    model[0].weight, model[0].bias, model[2].weight, model[2].bias = params
    return model


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def assert_close(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps_before", [0, 3])
def test_it_trains_as_the_stock_form_does_but_for_rounding(kind, steps_before):
    # From its fifth step, RAdam's choice of formula depends on rounding.
    model, inputs = mlp(), batches(4)
    reference = copy.deepcopy(model)
    fit(reference, inputs, make(kind, reference))

    optimizer = make(kind, model)
    fit(model, inputs[:steps_before], optimizer)
    assert cg.capturable(optimizer) is optimizer
    fit(model, inputs[steps_before:], optimizer)

    assert type(optimizer) is getattr(optim, kind)
    assert_capturable(optimizer)
    assert_close(model, reference)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_resumes_bit_for_bit(kind):
    model, resumed, inputs = mlp(), mlp(), batches(6)
    optimizer, fresh = cg.capturable(make(kind, model)), cg.capturable(make(kind, resumed))
    fit(model, inputs[:3], optimizer)
    resumed.load_state_dict(model.state_dict())
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_capturable(fresh)
    assert_same_bits(fit(resumed, inputs[3:], fresh), fit(model, inputs[3:], optimizer))


@pytest.mark.parametrize("kind", KINDS)
def test_a_stock_checkpoint_loads_into_the_same_tensors(kind):
    model, reference, inputs = mlp(), mlp(), batches(4)
    optimizer, stock = cg.capturable(make(kind, model)), make(kind, reference)
    stock.param_groups[0]["lr"] = 0.005
    fit(model, inputs[:1], optimizer)
    fit(reference, inputs[:3], stock)
    before = tensors_of(optimizer)

    model.load_state_dict(reference.state_dict())
    optimizer.load_state_dict(through_a_file(stock.state_dict()))

    assert_capturable(optimizer)
    assert list(map(id, tensors_of(optimizer))) == list(map(id, before))
    fit(model, inputs[3:], optimizer)
    fit(reference, inputs[3:], stock)
    assert_close(model, reference)


def test_a_checkpoint_in_another_memory_format_takes_that_of_the_parameters():
    reference, model = convnet(), convnet().to(memory_format=torch.channels_last)
    stock, optimizer = make("Adam", reference), cg.capturable(make("Adam", model))
    fit(reference, images(1), stock)
    optimizer.load_state_dict(through_a_file(stock.state_dict()))
    loaded = optimizer.state[model[0].weight]["exp_avg"]
    assert loaded.stride() == model[0].weight.stride()
    assert torch.equal(loaded, stock.state[reference[0].weight]["exp_avg"])


def test_a_checkpoint_taken_earlier_keeps_its_rate():
    optimizer = cg.capturable(optim.Adam(mlp().parameters(), lr=0.5))
    checkpoint = optimizer.state_dict()
    optimizer.param_groups[0]["lr"].fill_(0.25)
    optimizer.load_state_dict(checkpoint)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_groups_that_share_a_rate_tensor_can_be_given_different_rates():
    def groups():
        return [{"params": mlp().parameters()}, {"params": mlp().parameters()}]

    optimizer = cg.capturable(optim.Adam(groups(), lr=torch.tensor(1.0)))
    stock = optim.Adam(groups(), lr=0.5)
    stock.param_groups[1]["lr"] = 0.25
    optimizer.load_state_dict(stock.state_dict())
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.5, 0.25]


def test_a_second_call_changes_nothing():
    model = mlp()
    optimizer = cg.capturable(sgd(model))
    fit(model, batches(1), optimizer)
    before = tensors_of(optimizer)
    cg.capturable(optimizer)
    assert list(map(id, tensors_of(optimizer))) == list(map(id, before))
    assert len(optimizer._optimizer_step_pre_hooks) == 1


SCHEDULES = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 6),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 6),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=3), lr_scheduler.StepLR(o, 1)], [3]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("made", ["before", "after"])
def test_a_scheduler_fills_the_rate_in_place(schedule, made):
    stock, optimizer = make("Adam", mlp()), make("Adam", mlp())
    if made == "after":
        cg.capturable(optimizer)
    schedulers = [SCHEDULES[schedule](each) for each in (stock, optimizer)]
    if made == "before":
        cg.capturable(optimizer)
    rate = optimizer.param_groups[0]["lr"]
    for _ in range(5):
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()
        assert optimizer.param_groups[0]["lr"] is rate
        assert rate.item() == pytest.approx(stock.param_groups[0]["lr"], rel=1e-5)


def test_an_initial_rate_that_is_the_rate_itself_is_set_apart():
    optimizer = optim.Adam(mlp().parameters(), lr=torch.tensor(0.5))
    group = optimizer.param_groups[0]
    group["initial_lr"] = group["lr"]
    cg.capturable(optimizer)
    group["lr"].fill_(0.25)
    assert group["initial_lr"] == 0.5


def test_a_rate_tensor_of_the_users_own_stays_in_charge():
    rate = torch.tensor([0.5], dtype=torch.float64)
    optimizer = cg.capturable(optim.Adam(mlp().parameters(), lr=rate))
    rate.fill_(0.25)
    assert_capturable(optimizer)
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_an_added_group_is_capturable_with_a_rate_of_its_own():
    optimizer = cg.capturable(optim.AdamW(mlp().parameters(), lr=0.5))
    optimizer.add_param_group({"params": mlp().parameters()})
    optimizer.add_param_group({"params": [], "lr": 0.125})
    optimizer.param_groups[0]["lr"].fill_(0.25)
    assert_capturable(optimizer)
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.25, 0.5, 0.125]


def test_an_added_group_that_cannot_be_captured_is_refused_and_left_out():
    optimizer = cg.capturable(sgd(mlp()))
    with pytest.raises(ValueError, match="group 1 has a complex"):
        optimizer.add_param_group({"params": nn.Parameter(randn(3, dtype=torch.cfloat))})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_alike_and_keeps_the_form(duplicate):
    model, inputs = mlp(), batches(4)
    optimizer = cg.capturable(make("Adam", model))
    fit(model, inputs[:2], optimizer)
    twin = duplicate(optimizer)
    assert_same_bits(fit(model_of(twin), inputs[2:], twin), fit(model, inputs[2:], optimizer))

    twin.load_state_dict(make("Adam", mlp()).state_dict())
    twin.add_param_group({"params": mlp().parameters()})
    assert_capturable(twin)
    assert len(optimizer.param_groups) == 1


def test_a_pickle_names_nothing_private():
    assert b"._capturable" not in pickle.dumps(cg.capturable(sgd(mlp())))


@pytest.mark.usefixtures("no_collector")
def test_a_dropped_optimizer_is_freed_without_the_collector():
    cg.capturable(sgd(mlp()))  # torch's imports on first use leave cycles of their own.
    dropped = weakref.ref(cg.capturable(sgd(mlp())))
    assert dropped() is None


def test_adam_takes_complex_parameters_without_fusing():
    weight = nn.Parameter(randn(4, dtype=torch.cfloat))
    reference = copy.deepcopy(weight)
    for optimizer in (cg.capturable(optim.Adam([weight])), optim.Adam([reference])):
        optimizer.param_groups[0]["params"][0].abs().sum().backward()
        optimizer.step()
    torch.testing.assert_close(weight, reference)


def test_sgd_takes_a_parameter_that_is_unfrozen_later():
    model, inputs = mlp(), batches(4)
    reference = copy.deepcopy(model)
    for each, optimizer in ((model, cg.capturable(sgd(model))), (reference, sgd(reference))):
        each[0].requires_grad_(False)
        fit(each, inputs[:2], optimizer)
        each[0].requires_grad_(True)
        fit(each, inputs[2:], optimizer)
    assert_close(model, reference)


@pytest.mark.parametrize("dampening", [0, 0.5])
def test_sgd_survives_a_first_step_that_the_scaler_skips(dampening):
    def run(model, prepare):
        optimizer = prepare(optim.SGD(model.parameters(), 0.1, momentum=0.9, dampening=dampening))
        scaler = torch.amp.GradScaler(DEVICE)
        for x in inputs:
            optimizer.zero_grad()
            scaler.scale(loss_of(model(x))).backward()
            scaler.step(optimizer)
            scaler.update()

    inputs = [randn(4, WIDTH) * float("inf"), *batches(2)]
    model = mlp()
    reference = copy.deepcopy(model)
    run(model, cg.capturable)
    run(reference, lambda optimizer: optimizer)
    assert_close(model, reference)


def with_sparse_gradient():
    table = nn.Embedding(4, 4, sparse=True)
    table(torch.tensor([1])).sum().backward()
    return optim.SGD(table.parameters())


class Homemade(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})


def matrix(**options):
    return nn.Parameter(torch.ones(4, 4, **options))


REFUSED = {
    "Adagrad.*counts its steps on the CPU": lambda: optim.Adagrad([matrix()]),
    "Adafactor.*reads": lambda: optim.Adafactor([matrix()]),
    "LBFGS.*decides in Python": lambda: optim.LBFGS([matrix()]),
    "Muon.*reads": lambda: optim.Muon([matrix()]),
    "SparseAdam.*sparse gradients": lambda: optim.SparseAdam([matrix()]),
    "Homemade.*no 'capturable' option": lambda: Homemade([matrix()]),
    "sparse parameter or gradient": with_sparse_gradient,
    "differentiable=True": lambda: optim.Adam([matrix()], differentiable=True),
    "non-dense": lambda: optim.SGD([nn.Parameter(torch.ones(8)[::2])]),
    "spans cpu and meta": lambda: optim.Adam([matrix(), matrix(device="meta")]),
    "is on meta": lambda: optim.Adam([matrix(device="meta")]),
    "group 1 has a complex": lambda: optim.SGD(
        [{"params": [matrix()]}, {"params": [matrix(dtype=torch.cfloat)]}]
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_optimizer_without_such_a_form_is_refused_and_unchanged(message):
    optimizer = REFUSED[message]()
    before = copy.deepcopy((optimizer.state_dict(), optimizer.defaults, list(vars(optimizer))))
    with pytest.raises(ValueError, match=message):
        cg.capturable(optimizer)
    assert_same_bits((optimizer.state_dict(), optimizer.defaults, list(vars(optimizer))), before)


def test_what_is_no_optimizer_is_a_type_error():
    with pytest.raises(TypeError, match="expects a torch.optim.Optimizer.*Adam"):
        cg.capturable(optim.Adam)
