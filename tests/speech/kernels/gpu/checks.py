"""Each Triton kernel beside its reference. These run on a GPU, in Triton's interpreter, or only as far as compiling."""

import functools
from unittest import mock

import torch

from shardwright.speech.kernels.reference import Kernels, MergedKeys
from shardwright.speech.kernels.weight import Weight, quantize_int4, quantize_int8

# Of the relative L2 error from an fp32 reference on the same inputs: a few roundings to the type.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
REFERENCE = Kernels(torch.float32)


def kernels(dtype, fails=False):
    """Unless it `fails`, it may not fall back on the references: they would pass every check."""
    from shardwright.speech.kernels.gpu.backend import TritonKernels

    strict = {name: each.__wrapped__ for name, each in vars(TritonKernels).items() if hasattr(each, "__wrapped__")}
    return type("Strict", (TritonKernels,), {} if fails else strict)(dtype)


def error(ours, theirs):
    assert ours.shape == theirs.shape
    return float((ours.cpu().double() - theirs.double()).norm() / theirs.double().norm())


def _random(dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(dtype)


def linear(device, dtype, kind, rows, fused, inputs=640, outputs=37):
    random = _random(dtype)
    matrix = random(outputs, inputs) * inputs**-0.5
    packers = {"float": Weight, "int8": quantize_int8}
    packed = packers.get(kind, functools.partial(quantize_int4, group_size=kind))(matrix)
    weight = Weight(packed.data, random(outputs) if fused else None, packed.scale, packed.zero)
    x, add, norm = random(rows, 1, inputs) + 1, random(rows, 1, outputs), Weight(random(inputs), random(inputs))

    def run(table, change, change_weight):
        extras = {"norm": change_weight(norm), "activation": "gelu", "add": change(add)} if fused else {}
        return table.linear(change(x), table.prepare(change_weight(weight), True), **extras)

    ours = run(kernels(dtype), lambda tensor: tensor.to(device), lambda w: w.map(lambda tensor: tensor.to(device)))
    return error(ours, run(REFERENCE, torch.Tensor.float, lambda w: w.to(torch.float32)))


def overflow(device, _dtype, rows):
    """The residual stream is clamped in fp16, whatever the type under test."""
    x, weight, add = torch.ones(rows, 16), torch.tensor([[1e3], [-1e3]]).repeat(1, 16), torch.tensor([6e4, -6e4])
    x, weight, add = (tensor.half().to(device) for tensor in (x, weight, add.repeat(rows, 1)))
    expected = Kernels(torch.float16).linear(x.cpu(), Weight(weight.cpu()), add=add.cpu())
    return error(kernels(torch.float16).linear(x, Weight(weight), add=add), expected)


def self_attention(device, dtype, count, starts, beams, width=24, heads=2, slots=100):
    random, rows, starts = _random(dtype), len(starts), torch.tensor(starts)
    qkv, cache = random(rows, count, 3 * heads * width), random(2 * rows, 2, heads, slots, width)
    filled, origins = torch.arange(slots) < starts.clamp(max=slots - 1)[:, None], None
    if beams:
        drawn = torch.randint(rows, (rows, slots), generator=torch.Generator().manual_seed(1))
        origins = torch.where(filled, drawn, torch.arange(rows)[:, None])
    expected_cache = cache[::2].float().clone()
    expected = REFERENCE.self_attention(qkv.float(), expected_cache, starts, origins)
    cache[::2].masked_fill_(~filled[:, None, None, :, None], torch.nan)  # Reading an empty slot would show.
    cache = cache.to(device)[::2]
    ours = kernels(dtype).self_attention(
        qkv.to(device), cache, starts.to(device), origins.to(device) if beams else None
    )
    stored = (torch.arange(slots) < starts[:, None] + count)[:, None, None, :, None]
    return error(ours, expected) + error(cache.cpu().where(stored, 0), expected_cache.where(stored, 0))


def cross_attention(device, dtype, beams, count, split, windows=3, width=24, heads=2, positions=150):
    from shardwright.speech.kernels.gpu import attention

    random, active = _random(dtype), torch.arange(windows) != 1
    q, cache = random(windows * beams, count, heads * width), random(windows, 2, heads, positions, width)
    expected = REFERENCE.cross_attention(q.float(), cache.float(), heads, positions, active)
    cache[~active] = torch.nan
    expected[~active.repeat_interleave(beams)] = 0
    with mock.patch.object(attention, "_BUSY_PROGRAMS", 256 if split else 1):
        ours = kernels(dtype).cross_attention(q.to(device), cache.to(device), heads, positions, active.to(device))
    return error(ours, expected)


def merged_cross_attention(device, dtype, beams, split, lengths=(70, 150, 1, 64), width=24, heads=2, positions=150):
    """A key's bias against repeating the key, in caches that are filled to different lengths."""
    from shardwright.speech.kernels.gpu import attention

    random, active = _random(dtype), torch.ones(len(lengths), dtype=torch.bool)
    q, cache = random(len(lengths) * beams, 1, heads * width), random(len(lengths), 2, heads, positions, width)
    sizes = torch.randint(1, 9, (len(lengths), positions), generator=torch.Generator().manual_seed(1))
    expected = []
    for window, length in enumerate(lengths):
        sizes[window, length:] = 0
        repeated = cache[window : window + 1].float().repeat_interleave(sizes[window], 3)
        queries = q[window * beams : (window + 1) * beams].float()
        expected.append(REFERENCE.cross_attention(queries, repeated, heads, repeated.shape[3], active[:1]))
        cache[window, :, :, length:] = torch.nan  # Reading past its length would show.
    merged = MergedKeys(torch.tensor(lengths, device=device), sizes.log().to(device))
    with mock.patch.object(attention, "_BUSY_PROGRAMS", 256 if split else 1):
        ours = kernels(dtype).cross_attention(
            q.to(device), cache.to(device), heads, positions, active.to(device), merged
        )
    return error(ours, torch.cat(expected))


def search(device, dtype, beams, merged=False, fails=False):
    """A whole model, against transformers or, with merged padding, against its recipe."""
    from tests.speech.whisper.model import models

    model = models.random_model(encoder_layers=1, decoder_layers=1, max_source_positions=40 if merged else 20)
    with mock.patch("shardwright.speech.whisper.model.runtime.choose_kernels", return_value=kernels(dtype, fails)):
        runtime = (models.merging_runtime if merged else models.runtime_of)(model, device=device, dtype=dtype)
    padded = (models.padded_features(model), models.merged_logits) if merged else ()
    return models.search_error(runtime, model, beams, 3, *padded) / 5  # Errors add up over the layers.


def compiled_for(architecture, check, dtype, arguments):
    """Compile what `check` launches, with no GPU and without running it. Returns each kernel's shared memory."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    shared = {}

    def compile_only(kernel, *values, grid, warmup, num_stages=3, **named):
        values = dict(zip(kernel.arg_names, values, strict=False)) | named
        fixed = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
        signature = {name: "constexpr" if name in fixed else mangle_type(values[name]) for name in kernel.arg_names}
        aligned = {
            (p.num,): [["tt.divisibility", 16]]
            for p in kernel.params
            if p.name not in fixed and not p.do_not_specialize
            if torch.is_tensor(values[p.name]) or values[p.name] % 16 == 0
        }
        source = ASTSource(kernel, signature, fixed, aligned)
        binary = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_stages": num_stages})
        assert binary.asm["cubin"]
        shared[binary.name] = binary.metadata.shared

    with mock.patch.object(JITFunction, "run", compile_only):
        check("cpu", dtype, *arguments)
    return shared


def without_a_compiler(dtype):
    """The error of a whole search when no kernel can be built, and the warnings."""
    from triton.runtime.jit import JITFunction

    from shardwright.speech.kernels.gpu import backend

    with (
        mock.patch.object(JITFunction, "run", side_effect=RuntimeError("Failed to find C compiler.")),
        mock.patch.object(backend.logger, "warning") as warning,
    ):
        found = search("cpu", dtype, 2, fails=True)
    return found, [call.args[0] % call.args[1:] for call in warning.call_args_list]
