"""What a policy can say: the roles of a family's modules, and plain rules that replace parts of them.

A `path` is the end of a module's dotted name, and `*` stands for any text within one of its parts: "*_attn" matches
`model.encoder.layers.0.self_attn`. So one policy serves every task head, whatever prefix the head adds. A path that
starts with `^` is a whole name.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, get_args

from shardwright.common.validation import require_choice

if TYPE_CHECKING:
    from torch import Tensor, nn

TermKind = Literal["tokens", "classes", "position", "problem_type", "own"]
Divisor = Literal["label", "attended label", "row", "nothing"]


class _Frozen:
    """A base class that stores list fields as tuples, and takes a lone name for a list of one."""

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            if str(field.type).startswith("Sequence"):
                value = getattr(self, field.name)
                object.__setattr__(self, field.name, (value,) if isinstance(value, str) else tuple(value))


@dataclass(frozen=True)
class Attention(_Frozen):
    """An attention block, which tensor parallelism splits by head.

    Attributes:
        path: The blocks.
        qkv: The input projections, which share one parent. With two names the second holds all keys, then all
            values; with one, it holds all queries, then keys, then values.
        out: The output projection.
        head_size: The attribute of the projections' parent that gives the width of a head. So are the rest.
        per_head: Numbers that are proportional to the count of heads. Those that do not exist are passed over.
            "config.name" is a field of the config, as this block alone sees it.
        queries_per_key: The number of query heads that share one key/value head.
        head_tables: Embeddings with a column per head, such as a position bias, and other tensors with an entry each.
        shared: Submodules and parameters that all heads use, such as a norm over one head's width.
        fusable: Whether `scaled_dot_product_attention` computes this attention.
        optional: Whether a model may have no such block.
        interleaved: Whether a packed projection goes head by head instead: each key/value head's queries, then its
            key, then its value.
        heads: The numbers of query heads and of key/value heads, where `head_size` does not give them.
        per_key: Numbers that are proportional to the count of key/value heads.
        gates: Further projections with some outputs for each query head.
        across: Submodules that take all heads at once, such as a norm over the whole width.
        head_arguments: Arguments of the projections' parent with an entry for each head, such as ALiBi's biases.
        memory: Its arguments that it projects beside the hidden states, if the stack's `memory` is not among them.
        reads_width: Whether it takes the width of all heads from its input's shape.
        residual: Whether it does more with its input than attend, such as adding it to the result.
    """

    path: str
    _: KW_ONLY
    qkv: Sequence[str]
    out: str
    head_size: str = "head_dim"
    per_head: Sequence[str] = ()
    queries_per_key: str = "num_key_value_groups"
    head_tables: Sequence[str] = ()
    shared: Sequence[str] = ()
    fusable: bool = True
    optional: bool = False
    interleaved: bool = False
    heads: tuple[int, int] | None = None
    per_key: Sequence[str] = ()
    gates: Sequence[str] = ()
    across: Sequence[str] = ()
    head_arguments: Sequence[str] = ()
    memory: Sequence[str] = ()
    reads_width: bool = False
    residual: bool = False


@dataclass(frozen=True)
class Mlp(_Frozen):
    """A feed-forward block, which tensor parallelism splits by hidden unit.

    Attributes:
        path: The blocks.
        up: The projections into the hidden units. Those that a block lacks are passed over, if one remains.
        down: The projection back.
        optional: Whether a model may have no such block.
        packed: Whether a projection may hold several, such as all the gates and then all the values.
        interleaved: Whether such a projection goes unit by unit instead.
        per_unit: Numbers of the projections' parent that are proportional to the count of hidden units.
        shared: Its submodules whose parameters all units use, such as an activation that learns.
        across: Those that take all units at once, such as a norm.
        residual: Whether it does more with its input than project it, such as adding it to the result.
    """

    path: str
    _: KW_ONLY
    up: Sequence[str]
    down: str
    optional: bool = False
    packed: bool = False
    interleaved: bool = False
    per_unit: Sequence[str] = ()
    shared: Sequence[str] = ()
    across: Sequence[str] = ()
    residual: bool = False


@dataclass(frozen=True)
class Experts:
    """The experts of a mixture, which `ep` and `tp` ranks share out.

    They are one module, each of whose parameters has an entry for every expert in its first dimension. It takes
    `[tokens, width]` states, the experts chosen for each token and their weights, and returns the weighted sum.

    Attributes:
        path: The modules.
        count: Their attribute with the number of experts.
        optional: Whether a model may have no such module.
    """

    path: str
    _: KW_ONLY
    count: str = "num_experts"
    optional: bool = False


@dataclass(frozen=True)
class RmsNorm:
    """A class of norm that computes `x / sqrt(mean(x**2) + eps) * (offset + weight)`.

    Attributes:
        owner: The class, or its name.
        eps: The attribute that holds the epsilon.
        offset: What the class adds to its weight.
    """

    owner: type | str
    _: KW_ONLY
    eps: str = "variance_epsilon"
    offset: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Vocabulary(_Frozen):
    """The modules with a row per token, which tensor parallelism splits by token.

    Attributes:
        embedding: The paths of the token embeddings.
        head: The path of the projection onto the vocabulary, in the classes that have one.
    """

    embedding: Sequence[str]
    head: str | None = None


@dataclass(frozen=True)
class Padding(_Frozen):
    """Padding that a stack's layers attend to, and that `Options(merge_padding=True)` may merge.

    The stack's layers must treat positions alike, as they do when the stem adds a position table.

    Attributes:
        features: The model's argument `[rows, bins, frames]`. A row's padding is the frames that equal its last.
        stride: The frames in one position.
        groups: Pairs of the least positions of content, and the number of padding positions that then become one.
        mask: The argument by which the stack's layers take a bias for their attention scores.
        memory_mask: That by which the layers of a stack that reads it take one for their cross-attention.
    """

    features: str
    _: KW_ONLY
    stride: int = 1
    groups: Sequence[tuple[int, int]] = ((0, 4),)
    mask: str = "attention_mask"
    memory_mask: str = "encoder_attention_mask"


@dataclass(frozen=True)
class Stack(_Frozen):
    """A list of layers that run in turn, each taking the hidden states first and returning them first.

    A policy lists its stacks in the order that they run. A class may lack some of them.

    Attributes:
        path: The `ModuleList`.
        stem: The modules with parameters that run before the first layer. A name is looked up beside the list,
            then in each module above it.
        tail: Those that finish the stack's result. All other modules go on the last pipeline stage.
        reads: The path of the stack whose result this one attends to.
        memory: The argument by which the stack's model takes what it attends to. None leaves that to the blocks.
        positions: A usual sequence length, or the config field with it, for estimates of cost and memory.
        layerdrop: The attribute of the stack's model that holds the chance of skipping a layer. It may be dotted.
        every_layer: A config flag that makes the task head read every layer's output.
        padding: How its padding may be merged, if it may.
        tower: Whether it runs only for some inputs, as a vision tower does, or not once for each layer in turn. Then
            only `tp` splits it: every pipeline stage runs it, and FSDP gathers it whole.
        plain: Whether each layer returns nothing but hidden states of the shape that it took. A pipeline then needs
            no layer to run on the meta device.
        hands_on: An argument that each layer returns second, for the next. A layer that makes it is never skipped.
    """

    path: str
    _: KW_ONLY
    stem: Sequence[str] = ()
    tail: Sequence[str] = ()
    reads: str | None = None
    memory: str | None = "encoder_hidden_states"
    positions: int | str = 512
    layerdrop: str | None = None
    every_layer: str | None = None
    padding: Padding | None = None
    tower: bool = False
    plain: bool = False
    hands_on: str | None = None


@dataclass(frozen=True)
class Term:
    """One mean in a loss.

    Attributes:
        kind: "tokens" is cross-entropy on the unchanged output of the vocabulary's head, which is then never held
            whole; "classes" is cross-entropy on any other logits; "position" is cross-entropy over the sequence,
            ignoring labels beyond it; "problem_type" follows that config field, as sequence classifiers do; "own" is
            whatever the model computes from the labels, such as CTC.
        logits: The field of the model's output.
        labels: The argument with the labels. The term is left out of a batch that lacks it.
        shift: Whether each position predicts the next one's label.
        weight: The term's factor in the loss.
        output: The field of the model's output that the term adds to.
        per: What the model divides an "own" loss by: the labels that are not ignored, those of them that the
            attention mask keeps, the rows, or nothing.
    """

    kind: TermKind
    _: KW_ONLY
    logits: str = "logits"
    labels: str = "labels"
    shift: bool = False
    weight: float = 1.0
    output: str = "loss"
    per: Divisor = "label"

    def __post_init__(self) -> None:
        require_choice("A term's kind", self.kind, get_args(TermKind))
        require_choice("A term's per", self.per, get_args(Divisor))


@dataclass(frozen=True)
class RouterLoss:
    """The load-balancing loss of a mixture of experts, as Switch Transformers has it.

    Over the tokens of all layers, it is the number of experts times the sum, over the experts, of how often each is
    chosen times its mean probability. Padding does not count.

    Attributes:
        path: The routers.
        output: The place of the logits among a router's results, if it has several.
        switch: The argument, or else the config field, that turns this loss on.
        weight: The attribute of the model, or else the config field, with its factor.
        top_k: The one with the number of experts for each token.
    """

    path: str
    _: KW_ONLY
    output: int = 0
    switch: str = "output_router_logits"
    weight: str = "router_aux_loss_coef"
    top_k: str = "num_experts_per_tok"


@dataclass(frozen=True)
class Loss(_Frozen):
    """The loss of one model class, and of the subclasses that keep its `forward`.

    Attributes:
        owner: The class, or its name.
        terms: The means that it sums.
        decoder_inputs: Whether missing `decoder_input_ids` are the labels, moved one place to the right.
        longest: The config field that limits the labels' length.
        loss_kwargs: Whether the class honours transformers' `num_items_in_batch` and `shift_labels`.
        router: The load-balancing loss that it adds, if it may.
    """

    owner: type | str
    terms: Sequence[Term]
    _: KW_ONLY
    decoder_inputs: bool = False
    longest: str | None = None
    loss_kwargs: bool = False
    router: RouterLoss | None = None


@dataclass(frozen=True)
class _Rule:
    owner: type | str
    name: str
    _: KW_ONLY
    optional: bool = False


@dataclass(frozen=True)
class ReplaceModule(_Rule):
    """Replace the submodule `name` of every `owner` (a class or its name) by `convert(submodule)`.

    The new module takes over the old one's parameters and buffers under the same names, so that what is saved stays
    ordinary. `convert` also runs on the meta device. Unless it is `optional`, a rule must match something.
    """

    convert: Callable[[nn.Module], nn.Module]


@dataclass(frozen=True)
class ReplaceMethod(_Rule):
    """Replace the method `name` of every `owner` (a class or its name) by `function(module, ...)`."""

    function: Callable[..., Any]


@dataclass(frozen=True)
class ReplaceAttribute(_Rule):
    """Set the plain attribute `name` of every `owner` (a class or its name) to `value`."""

    value: object


@dataclass(frozen=True)
class ReplaceParameter(_Rule):
    """Replace the parameter `name` of every `owner` (a class or its name), and its ties, by `convert(parameter)`.

    The shape stays. To change whether it trains, return a `Parameter`. `restore` keeps the new one.
    """

    convert: Callable[[nn.Parameter], Tensor]


Rule = ReplaceModule | ReplaceMethod | ReplaceAttribute | ReplaceParameter


@dataclass(frozen=True, kw_only=True)
class Policy(_Frozen):
    """What the modules of a model family are. Every pass works from this one description.

    Attributes:
        model_type: The `config.model_type` that it serves.
        extends: A policy, or a registered model type, to start from. An entry here replaces the one there that has
            the same path or owner; the others, and all rules, are added.
        attention: The attention blocks.
        mlp: The feed-forward blocks.
        experts: The experts of each mixture.
        norms: The RMS norms. `torch.nn.LayerNorm` is fused already and needs no entry.
        vocabulary: The token embedding and the head.
        stacks: The lists of layers.
        replicated: Modules outside the layers that every pipeline stage holds and runs, as layers on several stages
            need their results.
        losses: The loss of each class that has one.
        rules: Plain replacements, made in order before any pass.
    """

    model_type: str
    extends: Policy | str | None = None
    attention: Sequence[Attention] = ()
    mlp: Sequence[Mlp] = ()
    experts: Sequence[Experts] = ()
    norms: Sequence[RmsNorm] = ()
    vocabulary: Vocabulary | None = None
    stacks: Sequence[Stack] = ()
    replicated: Sequence[str] = ()
    losses: Sequence[Loss] = ()
    rules: Sequence[Rule] = ()
