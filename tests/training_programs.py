"""Pieces that the training programs share."""

import copy

import torch
from programs import DEVICE, randn
from torch import nn

# A step settles later than a forward does, because its first call creates the optimizer's state.
STEPS = 12

# The optimizers that `cg.capturable` takes.
KINDS = ["Adadelta", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]


def loss_of(output):
    return output.float().square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def gradients(model):
    return {name: copy.deepcopy(param.grad) for name, param in model.named_parameters()}


def snapshot(model, optimizer):
    """Weights, buffers, gradients and optimizer state as they are now."""
    return copy.deepcopy((model.state_dict(), optimizer.state_dict())), gradients(model)


def train(model, compute_loss, inputs, optimizer=None):
    """The ordinary loop. Returns the loss and a snapshot for every step."""
    optimizer = optimizer or sgd(model)
    history = []
    for x in inputs:
        optimizer.zero_grad()
        loss = compute_loss(x)
        loss.backward()
        optimizer.step()
        history.append((loss.detach(), snapshot(model, optimizer)))
    return history


def fit(model, inputs, optimizer=None):
    """`train`, for a model that is called once in each step."""
    return train(model, lambda x: loss_of(model(x)), inputs, optimizer)


def whole_step(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = loss_of(model(x))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def run_steps(step, model, optimizer, inputs, between=lambda: None):
    """Calls a whole step on each input. Returns its result and a snapshot for every step."""
    history = []
    for x in inputs:
        history.append((step(x), snapshot(model, optimizer)))
        between()
    return history


def images(count=STEPS):
    """Different inputs for `convnet`."""
    return [randn(4, 3, 8, 8) for _ in range(count)]


class Calls(nn.Module):
    """A module whose forward is `function(self, *inputs)`, with the given children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)
        self.to(DEVICE)

    def forward(self, *inputs):
        return self.function(self, *inputs)
