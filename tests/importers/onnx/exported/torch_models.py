"""PyTorch and Transformers models with random weights, from both exporters and after the usual optimisers.

Each entry of MODELS returns a model, and the inputs of each call.
"""

import io
import tempfile
from functools import partial
from pathlib import Path

import onnx
import onnxruntime
import torch
import torch.nn.functional as F
import transformers as hf
from onnxruntime import quantization
from onnxruntime.quantization import matmul_bnb4_quantizer, matmul_nbits_quantizer
from onnxruntime.transformers import float16, optimizer
from torch import nn


class Wrapper(nn.Module):
    def __init__(self, run, layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)
        for weight in self.parameters():
            # Zero biases and unit scales would hide mistakes.
            weight.data += 0.1 * torch.randn_like(weight)

    def forward(self, *inputs):
        return self.run(*self.layers, *inputs)


def exported(run, inputs, layers=tuple, *, opset, dynamo=False, sizes=((3, 12), (1, 17), (2, 9))):
    """`inputs(batch, length)` makes the arguments; each axis that follows one of the two is left free."""

    def export():
        torch.manual_seed(0)
        module, calls = Wrapper(run, layers()).eval(), [inputs(*each) for each in sizes]
        free = [
            {at: "length" if at else "batch" for at in range(a.ndim) if a.shape[at] != b.shape[at]}
            for a, b in zip(calls[0], calls[-1])
        ]
        names = [f"x{at}" for at in range(len(free))]
        settings = {"input_names": names, "opset_version": opset, "dynamo": dynamo, "verbose": False}
        if dynamo:
            shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free)
            model = torch.onnx.export(module, calls[0], dynamic_shapes=(shapes,), **settings).model_proto
        else:
            torch.onnx.export(
                module, calls[0], file := io.BytesIO(), dynamic_axes=dict(zip(names, free)), **settings
            )
            model = onnx.load_from_string(file.getvalue())
        used = {value.name for value in model.graph.input}
        return model, [{name: x.numpy() for name, x in zip(names, call) if name in used} for call in calls]

    return export


def images(batch, side):
    return (torch.randn(batch, 4, side, side),)


def photos(batch, side):
    return (torch.randn(batch, 3, 32, 32),)


def frames(batch, length):
    return (torch.randn(batch, length, 8),)


def tokens(batch, length):
    return torch.randint(3, 50, (batch, length)), (
        torch.arange(length) < length - torch.arange(batch)[:, None]
    ).long()


def resampling(x):
    grid = x[:, :2].permute(0, 2, 3, 1)
    return (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, scale_factor=0.7, mode="bilinear"),
        F.interpolate(x, size=(5, 21), mode="bicubic", align_corners=True),
        F.grid_sample(x, grid, padding_mode="reflection", align_corners=False),
        F.pixel_shuffle(x, 2),
        F.pad(x, (1, 2, 3, 0), "replicate"),
        F.unfold(x, 3, padding=1, stride=2),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        *F.max_pool2d(x, 3, 2, ceil_mode=True, return_indices=True),
    )


def warping(x):
    return F.grid_sample(x, F.affine_grid(x[:, :2, 0, :3], x.shape, align_corners=False), align_corners=False)


def indexing(x):
    y = x.clone()
    y[:, 1::2, :3] = 0.5
    y[y > 1] = -1
    values, order = x.sort(1, descending=True)
    return (
        y,
        values.cumsum(1).flip(1).roll(2, 2),
        x.gather(1, order[:, :3]),
        torch.zeros_like(x).scatter_add(2, order % 8, x),
        x[x > 0.5],
        x[:, [0, -1], [2, 3]],
        x.tril(1).repeat(1, 2, 1),
        torch.einsum("bij,bkj->bik", x, x).logsumexp(-1),
        F.one_hot(x.argmax(-1), 8),
        torch.stack(x.chunk(2, -1)).var(2),
        torch.div(order - 5, 3, rounding_mode="floor") + (order - 5) % 4,
        torch.atan2(x, y + 3) + F.normalize(x, dim=1) + F.softplus(x) + F.mish(x) + F.glu(x).mean(),
        torch.arange(x.shape[1])[None] * torch.linspace(0, 1, 5)[:, None],
    )


def spectrogram(x):
    spectrum = torch.stft(x.flatten(1), 16, 4, window=torch.hann_window(16), return_complex=True)
    return spectrum.abs().log1p(), torch.view_as_real(torch.fft.rfft(x))


@torch.jit.script
def growing_list(x):
    kept = [x[:, 0]]
    for at in range(1, x.size(1)):
        if bool(x[:, at].sum() > 0):
            kept.append(torch.tanh(x[:, at] + kept[-1]))
    return torch.stack(kept, 1)


def branches(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin().sum(1), lambda x: x.cos().amax(1), (x,))


def classic_cnn():
    return [
        nn.Sequential(
            *(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.PReLU(8), nn.MaxPool2d(2)),
            *(nn.ConvTranspose2d(8, 6, 3, 2, groups=2), nn.InstanceNorm2d(6, affine=True), nn.ReLU6()),
            *(nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.AvgPool2d(3, 2, 1), nn.Dropout()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 5), nn.LogSoftmax(1)),
        )
    ]


def plain_cnn():
    return [
        nn.Sequential(
            *(nn.Conv2d(4, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=8)),
            *(nn.LeakyReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5), nn.Sigmoid()),
        )
    ]


def recurrent_layers():
    return (
        nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True),
        nn.GRU(12, 5),
        nn.RNN(5, 4, nonlinearity="relu"),
    )


def recurrent(lstm, gru, rnn, x):
    return rnn(gru(lstm(x)[0].transpose(0, 1))[0])


def apply(layer, x):
    return layer(x)


def transformer(kind, inputs=tokens, *, opset=18, dynamo=True, **settings):
    def layers():
        return [hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **settings))]

    def run(model, x, mask=None):
        if mask is None:
            return model(x)[0]
        others = {"decoder_input_ids": x[:, :5]} if model.config.is_encoder_decoder else {}
        return model(x, attention_mask=mask, use_cache=False, **others)[0]

    return exported(run, inputs, layers, opset=opset, dynamo=dynamo)


def rewritten(export, *rewrites):
    """Each rewrite takes the path to read, the path to write, and inputs to calibrate with."""

    def rewrite():
        model, calls = export()
        with tempfile.TemporaryDirectory() as folder:
            for each in rewrites:
                onnx.save(model, Path(folder, "before.onnx"))
                each(f"{folder}/before.onnx", f"{folder}/after.onnx", calls)
                model = onnx.load(Path(folder, "after.onnx"))
        return model, calls

    return rewrite


def optimised(source, target, calls):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = target
    onnxruntime.InferenceSession(source, options)


def fused(source, target, calls):
    optimizer.optimize_model(source, "bert", num_heads=4, hidden_size=32).save_model_to_file(target)


def halved(source, target, calls):
    onnx.save(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def dynamic_int8(source, target, calls):
    # Seven bits keep the peer's int8 kernels from saturating on older processors.
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, target, reduce_range=True, extra_options=options)


def static_int8(source, target, calls, **settings):
    class Calibration(quantization.CalibrationDataReader):
        get_next = staticmethod(partial(next, iter(calls), None))

    quantization.quantize_static(source, target, Calibration(), reduce_range=True, **settings)


def four_bit_blocks(source, target, calls):
    quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        onnx.load(source), block_size=16, op_types_to_quantize=("MatMul", "Gather")
    )
    quantiser.process()
    quantiser.model.save_model_to_file(target)


def normal_float4(source, target, calls):
    quantiser = matmul_bnb4_quantizer.MatMulBnb4Quantizer(onnx.load(source), quant_type=1, block_size=16)
    quantiser.process()
    quantiser.model.save_model_to_file(target)


TEXT = {
    "vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4,
    "intermediate_size": 48, "max_position_embeddings": 32, "pad_token_id": 0,
}  # fmt: skip
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
BERT = transformer("bert", opset=14, dynamo=False, attn_implementation="eager", **TEXT)
CNN = exported(apply, images, plain_cnn, opset=13)
RECURRENT = exported(recurrent, frames, recurrent_layers, opset=14)
OPERATORS = {
    "quant_format": quantization.QuantFormat.QOperator,
    "activation_type": quantization.QuantType.QUInt8,
}

MODELS = {
    **{
        f"cnn_opset_{opset}": exported(apply, images, classic_cnn, opset=opset)
        for opset in (9, 10, 11, 13, 20)
    },
    "cnn_opset_7": exported(apply, images, plain_cnn, opset=7),
    "cnn_dynamo": exported(apply, images, classic_cnn, opset=23, dynamo=True),
    "resampling": exported(resampling, images, opset=20),
    "resampling_dynamo": exported(resampling, images, opset=20, dynamo=True),
    "warping": exported(warping, images, opset=20),
    "indexing": exported(indexing, frames, opset=17),
    "indexing_dynamo": exported(indexing, frames, opset=21, dynamo=True),
    "spectrogram": exported(spectrogram, frames, opset=20, dynamo=True),
    "growing_list": exported(growing_list, frames, opset=16),
    "branches": exported(branches, frames, opset=20, dynamo=True),
    "recurrent": RECURRENT,
    "encoder_layer": exported(
        apply, frames, lambda: [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)], opset=23, dynamo=True
    ),
    "bert": BERT,
    "deberta": transformer(
        "deberta-v2", relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=8, **TEXT
    ),
    "modern_bert": transformer("modernbert", **TEXT | {"num_hidden_layers": 2, "local_attention": 4}),
    "qwen": transformer("qwen3", opset=21, **DECODER),
    "gemma": transformer("gemma2", sliding_window=4, **DECODER),
    "bart": transformer(
        "bart",
        vocab_size=50,
        d_model=16,
        encoder_layers=1,
        decoder_layers=1,
        encoder_ffn_dim=24,
        decoder_ffn_dim=24,
    ),
    "convnext": transformer("convnext", photos, num_stages=2, hidden_sizes=[8, 12], depths=[1, 1]),
    "swin": transformer(
        "swin",
        photos,
        opset=17,
        dynamo=False,
        image_size=32,
        embed_dim=8,
        depths=[2],
        num_heads=[2],
        window_size=4,
    ),
    "bert_optimised": rewritten(BERT, optimised),
    "bert_fused": rewritten(BERT, fused),
    "cnn_optimised": rewritten(CNN, optimised),
    "bert_four_bit_blocks": rewritten(transformer("bert", dynamo=False, **TEXT), four_bit_blocks),
    "bert_normal_float4": rewritten(BERT, normal_float4),
}
# Activations are rounded in these, so a last-bit difference can move one by a whole step.
COARSE_MODELS = {
    "bert_float16": rewritten(BERT, halved),
    "bert_int8": rewritten(BERT, dynamic_int8),
    "bert_fused_int8": rewritten(BERT, fused, dynamic_int8, optimised),
    "recurrent_int8": rewritten(RECURRENT, dynamic_int8),
    "cnn_dynamic_int8": rewritten(CNN, dynamic_int8),
    "cnn_qdq": rewritten(CNN, partial(static_int8, per_channel=True)),
    "cnn_operators": rewritten(CNN, partial(static_int8, **OPERATORS)),
    "bert_operators": rewritten(BERT, partial(static_int8, **OPERATORS)),
}
