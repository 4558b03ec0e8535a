"""Functions that a replay calls for real, and reads that go straight into the result."""

import sys

import pytest
import torch
from programs import CALLS, DEVICE, SEGMENT_CALLS, TwoBlocks, Watched, batches, compare, mlp, randn
from torch import nn
from training_programs import KINDS, STEPS, loss_of, run_steps, snapshot, whole_step

import torch_cudagraph_ext as cg
from torch_cudagraph_ext._guards import frames


def test_outside_a_wrapper_it_is_the_function():
    class Logger:
        @cg.eager
        def add(self, a, *, b):
            """Adds."""
            return self, a + b

    logger = Logger()
    assert logger.add(1, b=2) == (logger, 3) and Logger.add.__doc__ == "Adds."
    with pytest.raises(TypeError, match="found int"):
        cg.eager(3)


def test_what_the_function_does_is_neither_an_objection_nor_watched(capsys):
    history = []

    @cg.eager
    def log(x):
        history.append(x)
        print("logged")

    watched = Watched(lambda x: log(x) or x + 1, torch.ones(2))
    history.append(0)
    assert (watched.objection, watched.change, capsys.readouterr().out) == ("", None, "logged\n")


def test_a_logger_gets_this_calls_values_once_and_may_keep_them(no_grad):
    def program(wrap):
        model, history = TwoBlocks(), []

        @cg.eager
        def log(name, hidden, *, x):
            if x.is_cuda:
                torch.cuda.synchronize()
            history.append((name, hidden, hidden.max().item(), x))

        def call(x):
            hidden = model.first(x)
            log("hidden", hidden, x=x)
            return model.second(hidden.relu_()), hidden

        fast, inputs = wrap(call), batches(10)
        results = [fast(x) for x in inputs]
        same = [
            (it[1] is r[1], it[3] is x) for it, r, x in zip(history, results, inputs, strict=True)
        ]
        return results, history, same

    compare(program, at_least=6)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="its calls are not followed")
def test_numbers_that_are_read_for_a_logger_are_this_calls():
    class Logger:
        def __init__(self):
            self.lines = []

        @cg.eager
        def write(self, *values, **named):
            self.lines.append((values, named))

    def program(wrap):
        model, logger = mlp(), Logger()
        train = whole_step(model, torch.optim.Adam(model.parameters()))

        def step(x):
            logger.write(x.max().item(), x.argmax().item(), x.mul_(2), name="input")
            loss = train(x)
            logger.write({"loss": loss.item()}, first=x.min().item(), last=loss.exp().item())

        fast = wrap(step)
        return [fast(x) for x in batches(STEPS)], logger.lines

    compare(program, at_least=STEPS - 4)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="its calls are not followed")
def test_a_read_has_a_place_among_the_arguments_only_of_a_call_that_was_a_step():
    found = []

    def read():
        argument = frames.argument_of_step(sys._getframe(1))
        found.append(argument and (argument.key, argument.place))
        return 1

    def step(*args, **kwargs):
        frames.with_reads(sys._getframe(), (step, args, kwargs), [])

    for _ in range(2):
        step(read(), [0, read()], read() + 1, max(read(), 1), a=read(), b=read())
    assert found == [None] * 6 + [(-4, []), (-3, [(1, 2)]), None, None, ("a", []), ("b", [])]


def test_the_graph_goes_on_with_what_the_function_returns_changes_and_draws(no_grad):
    def program(wrap):
        model, steps = TwoBlocks(), iter(range(100))

        @cg.eager
        def adjust(hidden, x):
            hidden.mul_(next(steps))
            x.add_(1)
            model.second[0].bias.add_(0.5)
            return {"noise": torch.rand_like(hidden).t(), "nothing": None}

        def call(x):
            hidden = nn.functional.dropout(model.first(x), 0.5)
            first, second = adjust(hidden, x)["noise"], adjust(hidden, x)["noise"]
            return nn.functional.dropout(model.second(hidden + x), 0.5) @ first, second

        fast, inputs = wrap(call), batches(10)
        return [fast(x) for x in inputs], inputs, model.state_dict(), randn(3)

    compare(program, at_least=6)


@pytest.mark.parametrize("failing", range(7))
def test_an_error_in_the_function_leaves_what_eager_leaves(failing, no_grad):
    def program(wrap):
        total, calls, results = torch.zeros((), device=DEVICE), iter(range(100)), []

        @cg.eager
        def fail_once():
            if next(calls) == failing:
                raise KeyError("once")

        def call(x):
            total.add_(torch.rand_like(x.mul_(2)).sum())
            fail_once()
            total.mul_(torch.rand_like(total))
            return x.add_(1)

        fast, inputs = wrap(call), batches(12)
        for x in inputs:
            try:
                results.append(fast(x))
            except KeyError:
                results.append(total.clone())
        return results, inputs, total, randn(3)

    compare(program, at_least=5)


def in_a_try(function, hidden):
    try:
        cg.eager(function)(hidden)
    except KeyError:
        return hidden * 2
    return hidden


def with_a_list(function, hidden):
    found = []
    cg.eager(list.append)(found, hidden.shape[0])
    return hidden * len(found)


def under_autocast(function, hidden):
    with torch.autocast(DEVICE):
        return cg.eager(torch.mm)(hidden, hidden.t()).float().sum() + hidden


UNFIT = {
    "a try": in_a_try,
    "a list that it fills": with_a_list,
    "autocast": under_autocast,
    "a new closure": lambda f, hidden: cg.eager(lambda: hidden * 2)(),
    "a number": lambda f, hidden: hidden * cg.eager(torch.Tensor.item)(hidden.max()),
    "its own argument": lambda f, hidden: cg.eager(torch.Tensor.detach)(hidden),
    "a result that is changed": lambda f, hidden: cg.eager(torch.sin)(hidden).relu_(),
    "a read after it": lambda f, hidden: cg.eager(f)(hidden) or hidden * bool(hidden.max() > 0),
}


@pytest.mark.parametrize("use", UNFIT.values(), ids=UNFIT)
def test_a_call_step_that_a_replay_could_not_repeat_runs_once_between_segments(use, no_grad):
    def program(wrap):
        model, history = TwoBlocks(), []
        log = history.append
        fast = wrap(lambda x: model.second(use(log, model.first(x))))
        return [fast(x) for x in batches(SEGMENT_CALLS)], history

    compare(program, replayed="segments")


@pytest.mark.gpu
@pytest.mark.parametrize("change", ["shape", "state"])
def test_a_function_that_breaks_its_contract_later_gets_an_error(change, no_grad):
    model, settings = mlp(), {"rows": 4}

    @cg.eager
    def make():
        if change == "state" and settings["rows"] != 4:
            model.eval()
        return randn(settings["rows"] if change == "shape" else 4, 1)

    fast = cg.graphed(lambda x: make() * (model(x) if model.training else x))
    for x in batches():
        fast(x)
    settings["rows"] = 1
    with pytest.raises(
        cg.GraphError, match="unchanging shapes" if change == "shape" else "training"
    ):
        fast(x)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "SGD"])
def test_a_stock_optimizer_keeps_its_bits_under_a_schedule(kind):
    def program(wrap):
        model = mlp()
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = wrap(whole_step(model, optimizer))
        return run_steps(step, model, optimizer, batches(STEPS), scheduler.step), sorted(
            vars(optimizer)
        )

    compare(program, at_least=STEPS - 4)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_two_optimizers_step_in_one_call_and_losses_come_back_as_numbers(set_to_none):
    def program(wrap):
        models = [mlp(), mlp()]
        optimizers = [torch.optim.AdamW(model.parameters()) for model in models]

        def train(model, optimizer, x):
            loss = loss_of(nn.functional.dropout(model(x), 0.1))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad(set_to_none)
            return loss

        def step(x):
            first = train(models[0], optimizers[0], x)
            second = train(models[1], optimizers[1], models[0](x).detach())
            return {"first": first.item(), "both": (second.item(), x.sum())}

        fast = wrap(step)
        return [(fast(x), list(map(snapshot, models, optimizers))) for x in batches(STEPS)]

    compare(program, at_least=STEPS - 5)


def test_a_policy_update_with_distributions_is_replayed_whole():
    def program(wrap):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())

        def update(x, actions):
            mean, scale = model(x).chunk(2, -1)
            normal = torch.distributions.Normal(mean, scale.exp(), validate_args=True)
            choice = torch.distributions.Categorical(logits=mean, validate_args=True)
            loss = -(normal.log_prob(x[:, :8]).mean() + choice.log_prob(actions).mean())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.item()

        fast = wrap(update)
        results = [fast(x, torch.randint(8, (4,), device=DEVICE)) for x in batches(STEPS)]
        with pytest.raises(ValueError, match="support"):
            fast(randn(4, 16), torch.full((4,), 1000, device=DEVICE))
        return results, snapshot(model, optimizer)

    compare(program, at_least=STEPS - 4)


def test_hooks_and_a_later_scheduler_see_each_step():
    def program(wrap):
        model, seen = mlp(), []
        optimizer = torch.optim.Adam(model.parameters())
        step = wrap(whole_step(model, optimizer))
        results = run_steps(step, model, optimizer, batches(STEPS))
        optimizer.register_step_post_hook(lambda *_: seen.append(model[0].bias.grad))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        return results, run_steps(step, model, optimizer, batches(STEPS), scheduler.step), seen

    compare(program, at_least=STEPS)


def returned(read, x, y=0):
    return {
        "alone": lambda: read(),
        "in a tuple": lambda: (x, read(), y + 1),
        "in a dict": lambda: {"a": [read(), x.real], "b": y},
        "under a computed key": lambda: {x: y, y: read()},
        "in arithmetic": lambda: read() * 2,
        "negated": lambda: (-read(), x),
        "as an argument": lambda: max(read(), 1),
        "in a condition": lambda: x if read() else y,
        "as a key": lambda: {read(): x},
        "looked into": lambda: (read().real, x),
    }


PLACES = {
    "alone": [],
    "in a tuple": [(1, 3)],
    "in a dict": [(0, 2), (0, 2)],
    "under a computed key": [(1, 2)],
}


@pytest.mark.parametrize("form", returned(None, 1))
def test_only_a_value_that_goes_straight_into_the_result_has_a_place_there(form):
    base, places = sys._getframe(), []

    def read():
        places.append(frames.place_in_result(sys._getframe(1), base))
        return 1

    returned(read, 1)[form]()
    assert places == [PLACES.get(form)]


def test_a_read_is_returned_through_torchs_decorators_and_a_with_block():
    class Scores(TwoBlocks):
        @torch.no_grad()
        def forward(self, x):
            with torch.autocast(DEVICE):
                return super().forward(x).max().item(), x.argmax().item(), (x[0, 0] > 0).item()

    def program(wrap):
        fast = wrap(Scores())
        return [fast(x) for x in batches(2 * CALLS)]

    compare(program, at_least=CALLS)


def test_a_returned_read_is_of_the_value_at_that_time(no_grad):
    def program(wrap):
        total = torch.zeros((), device=DEVICE)
        fast = wrap(lambda x: (total.item(), total.add_(x.sum()).clone()))
        return [fast(x) for x in batches(2 * CALLS)]

    compare(program, replayed=None)
