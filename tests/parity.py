"""The parity harness: the stock model is the oracle for the loss, every gradient, and the weights after three steps."""

import copy

import numpy as np
import torch
import torch.distributed as dist
import transformers

import shardwright as sw
from shardwright.common.ranges import even_ranges
from shardwright.parallel.checkpoint.shards import local
from shardwright.parallel.layout import world_size
from shardwright.parallel.miniature.comparison import TOLERANCE, relative_errors, stock_loss
from tests import zoo
from tests.ranks import run_ranks

CLIP = 0.05
STEPS = [(5, 7), (3, 9), (1, 6)]  # Rows and length: uneven microbatches, then fewer rows than microbatches or ranks.


def assert_close(found, expected, what, tolerance=TOLERANCE):
    name, error = next(iter(relative_errors(found, expected).items()))
    assert error <= tolerance, f"{what}: {name} is off by {error:.2e}"


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def weights(model):
    return {name: tensor.detach() for name, tensor in model.state_dict().items()}


def whole_gradients(parallel):
    """Every gradient, whole, with the model left parallel. Ranks that hold the same part must agree on it exactly."""
    shards = parallel._executor.shards
    own = {}
    for placement, parameter in zip(shards.held, shards.parameters(), strict=True):
        for box in shards.boxes(placement):
            own[placement.name, box] = (
                None if parameter.grad is None else local(parameter.grad)[box.local].cpu().numpy()
            )
    found = {}
    shapes = {placement.name: placement.shape for placement in shards.placements}
    seen = {}
    for parts in shards.mesh.world.all_gather_object(own):
        for (name, box), part in parts.items():
            assert np.array_equal(seen.setdefault((name, box), part), part), f"the replicas of {name} disagree"
            if part is not None:
                found.setdefault(name, torch.full(shapes[name], torch.nan))[box.whole] = torch.from_numpy(part)
    return {name: found.get(name) for name in shapes}


def share_of(batch, parallel):
    run = even_ranges(len(next(iter(batch.values()))), parallel.dp_size)[parallel.dp_rank]
    return {name: value[run.start : run.stop] if torch.is_tensor(value) else value for name, value in batch.items()}


def oracle_loss(model, batch, loss_fn=None):
    outputs = model(**copy.deepcopy(batch))
    if loss_fn is None:
        return stock_loss(outputs)
    total, count = loss_fn(outputs, batch)
    return total / count


def reference_cross_entropy(hidden, weight, bias, labels):
    return torch.nn.functional.cross_entropy(
        torch.nn.functional.linear(hidden, weight, bias).float(), labels, reduction="sum"
    )


def core(model):
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def check_rank(name, layout, options=None, *, config=None, prepare=None, inputs=None, loss_fn=None, policy=None):
    stock = zoo.build(name, **config or {})
    stock = prepare(stock) if prepare else stock
    parallel = sw.parallelize(copy.deepcopy(stock), layout, options, policy=policy)
    loss_fn = loss_fn or zoo.loss_fn_for(name)
    optimizers = [
        torch.optim.SGD(parameters, lr=5.0) for parameters in (stock.parameters(), parallel.parameter_groups())
    ]
    for step, (rows, length) in enumerate(STEPS):
        batch = zoo.batch_for(name, step, rows, length)
        batch = inputs(batch) if inputs else batch
        expected = oracle_loss(stock, batch, loss_fn)
        expected.backward()
        loss = parallel.forward_backward(share_of(batch, parallel), loss_fn)
        assert_close({"loss": loss}, {"loss": expected.detach()}, f"{name}, step {step}")
        assert_close(whole_gradients(parallel), gradients(core(stock)), f"{name}, gradients at step {step}")
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), CLIP)
        assert norm > CLIP
        assert_close({"norm": parallel.clip_grad_norm_(CLIP)}, {"norm": norm}, f"{name}, step {step}")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    expected = oracle_loss(stock, batch, loss_fn).detach()
    assert_close(
        {"loss": parallel.loss(share_of(batch, parallel), loss_fn)}, {"loss": expected}, f"{name}, no gradients"
    )
    restored = sw.restore(parallel)
    assert [type(module) for module in restored.modules()] == [type(module) for module in stock.modules()]
    assert_close(weights(restored), weights(stock), f"{name}, weights")
    assert_close({"loss": oracle_loss(restored, batch, loss_fn).detach()}, {"loss": expected}, f"{name}, restored")


def check_one_step(config, layout, batch):
    """For a causal language model that is not in the zoo."""
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_config(config)
    parallel = sw.parallelize(copy.deepcopy(stock), layout, sw.Options(self_check=False))
    oracle_loss(stock, batch).backward()
    parallel.forward_backward(batch)
    assert_close(whole_gradients(parallel), gradients(stock), "the gradients")


def check_loaded(name, folder, layouts):
    """For a model as users have it: from transformers' `from_pretrained`, in bf16, and in training mode."""
    kind = getattr(transformers, name)
    stock = kind.from_pretrained(folder, dtype=torch.bfloat16).float().train()
    batch = zoo.batch_for(name)
    expected = oracle_loss(stock, batch)
    expected.backward()
    for layout in layouts:
        parallel = sw.parallelize(kind.from_pretrained(folder, dtype=torch.bfloat16).train(), layout)
        parallel.eval().loss(share_of(batch, parallel))  # transformers acts on each change of mode.
        loss = parallel.train().forward_backward(share_of(batch, parallel))
        assert_close({"loss": loss}, {"loss": expected.detach()}, f"{name}, {label(layout)}")
        assert_close(whole_gradients(parallel), gradients(stock), f"{name}, {label(layout)}")


def _check(name, layout, options, keywords):
    assert dist.get_world_size() == world_size(layout)
    check_rank(name, layout, options, **keywords)


def check_parity(name, layout, options=None, **keywords):
    run_ranks(world_size(layout), _check, name, layout, options, keywords)


def label(value):
    """A short test id for a layout."""
    if isinstance(value, sw.Layout | sw.Options):
        default = vars(type(value)())
        return (
            ",".join(f"{name}={setting}" for name, setting in vars(value).items() if setting != default[name])
            or "default"
        )
    return None


def spy(hook):
    """A hook that passes for one of the package's own, and so may look at this rank's shares."""
    hook.__module__ = "shardwright.spy"
    return hook
