"""The operators that are timed. Each model has one node, and one symbolic size, N."""

from dataclasses import dataclass, field

import numpy as np
import onnx

from benchmarks.feeds import Array

HALF, FLOAT, BOOL = "float16", "float32", "bool"
LARGE = 1 << 15  # rows of 4,096 float16 then make 256 MiB, five times the L2 cache of an H100


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int | str, ...]
    dtype: str = HALF
    below: int | str = 0  # integers are drawn from 0 up to this
    distinct: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    node: str  # in ONNX's textual syntax. It reads the inputs as a, b, c and writes y
    inputs: tuple[Tensor, ...]
    sizes: tuple[int, int] = (16, LARGE)  # N for a small call, and for a large one
    constants: dict[str, object] = field(default_factory=dict)
    reads: float | None = 1  # the share of the first input that must be read; None unless memory bounds it
    opset: int = 17

    def model(self) -> bytes:
        def declared(name: str, tensor: Tensor) -> str:
            kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype)))
            return f"{kind.lower()}[{','.join(map(str, tensor.shape))}] {name}"

        inputs = ", ".join(map(declared, "abc", self.inputs))
        head = f'<ir_version: 10, opset_import: ["" : {self.opset}]>'
        model = onnx.parser.parse_model(f"{head} one ({inputs}) => (y) {{ {self.node} }}")
        rng = np.random.default_rng(0)
        for name, constant in self.constants.items():
            array = constant
            if isinstance(constant, Tensor):
                array = rng.uniform(0.5, 1.5, constant.shape).astype(constant.dtype)
                array *= rng.choice([-1, 1], array.shape) / array[0].size ** 0.5 if array.ndim > 1 else 1
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        return model.SerializeToString()

    def moved_bytes(self, inputs: list[Array], output: Array) -> float | None:
        if self.reads is None:
            return None
        return inputs[0].nbytes * self.reads + sum(x.nbytes for x in inputs[1:]) + output.nbytes


ROWS, FLOAT_ROWS = Tensor(("N", 4096)), Tensor(("N", 2048), FLOAT)
HEADS, FEATURES = Tensor(("N", 512, 16, 64)), Tensor((4096,))
IMAGES, CHANNELS = Tensor(("N", 64, 128, 128)), Tensor((64,))
LOGITS, SQUARES = Tensor(("N", 50257), FLOAT), Tensor(("N", 1024, 1024))
BATCHES = (1, 128)


def _unary(name: str, x: Tensor = ROWS, opset: int = 17) -> Case:
    return Case(name, f"y = {name}(a)", (x,), opset=opset)


def _image(name: str, node: str, reads: float | None = 1, opset: int = 17, **constants: object) -> Case:
    return Case(name, node, (IMAGES,), BATCHES, constants, reads, opset)


CASES = (
    *map(_unary, ("Relu", "Sigmoid", "Tanh", "Erf", "Exp", "LeakyRelu", "HardSigmoid", "Sin")),
    _unary("Gelu", opset=20),
    Case("Add", "y = Add(a, b)", (ROWS, ROWS)),
    Case("Add, a bias", "y = Add(a, w)", (ROWS,), constants={"w": FEATURES}),
    _image("Mul, by channel", "y = Mul(a, w)", w=Tensor((64, 1, 1))),
    Case("Div, by row", "y = Div(a, b)", (FLOAT_ROWS, Tensor(("N", 1), FLOAT))),
    Case("Pow", "y = Pow(a, w)", (FLOAT_ROWS,), constants={"w": np.float32(2)}),
    Case("Clip", "y = Clip(a, l, h)", (ROWS,), constants={"l": np.float16(0), "h": np.float16(6)}),
    Case("Less", "y = Less(a, b)", (ROWS, ROWS)),
    Case("Where", "y = Where(a, b, c)", (Tensor(ROWS.shape, BOOL, 2), ROWS, ROWS)),
    Case("Cast", "y = Cast<to=10>(a)", (FLOAT_ROWS,)),
    Case("QuantizeLinear", "y = QuantizeLinear(a, s)", (FLOAT_ROWS,), constants={"s": np.float32(1 / 32)}),
    Case("DequantizeLinear", "y = DequantizeLinear(a, s)", (Tensor(("N", 2048), "uint8", 256),),
         constants={"s": np.float32(0.1)}),
    Case("Transpose, matrices", "y = Transpose<perm=[0,2,1]>(a)", (SQUARES,), BATCHES),
    Case("Transpose, heads", "y = Transpose<perm=[0,2,1,3]>(a)", (HEADS,), (1, 256)),
    _image("Transpose, to channels last", "y = Transpose<perm=[0,2,3,1]>(a)"),
    Case("Transpose, from RGB", "y = Transpose<perm=[0,3,1,2]>(a)", (Tensor(("N", 512, 512, 3), FLOAT),), (1, 96)),
    Case("Concat", "y = Concat<axis=1>(a, b)", (ROWS, ROWS), (16, LARGE // 2)),
    Case("Slice", "y = Slice(a, s, e, x)", (ROWS,), (16, 2 * LARGE), {"s": [1024], "e": [3072], "x": [1]}, 0.5),
    Case("Slice, unaligned", "y = Slice(a, s, e, x)", (ROWS,), constants={"s": [1], "e": [4096], "x": [1]}),
    Case("Expand", "y = Expand(a, s)", (Tensor(("N", 1, 512)),), (16, 2 * LARGE), {"s": [1, 8, 512]}),
    Case("Tile", "y = Tile(a, s)", (Tensor(("N", 1024)),), constants={"s": [1, 4]}),
    _image("Pad", "y = Pad(a, p)", p=[0, 0, 1, 1] * 2),
    _image("Pad, reflect", 'y = Pad<mode="reflect">(a, p)', p=[0, 0, 1, 1] * 2),
    _image("DepthToSpace", 'y = DepthToSpace<blocksize=2, mode="CRD">(a)'),
    Case("Trilu", "y = Trilu(a)", (SQUARES,), BATCHES),
    Case("Gather, rows", "y = Gather(a, b)", (ROWS, Tensor(("N",), "int64", "N", distinct=True))),
    Case("Gather, columns", "y = Gather<axis=1>(a, b)", (ROWS, Tensor((4096,), "int64", 4096, distinct=True))),
    Case("GatherElements", "y = GatherElements<axis=1>(a, b)", (FLOAT_ROWS, Tensor(("N", 2048), "int64", 2048))),
    Case("GatherND", "y = GatherND(a, b)", (ROWS, Tensor(("N", 1), "int64", "N", distinct=True))),
    Case("ScatterND", "y = ScatterND(a, b, c)", (ROWS, Tensor((16, 1), "int64", "N", True), Tensor((16, 4096)))),
    Case("ScatterND, add", 'y = ScatterND<reduction="add">(a, b, c)',
         (Tensor((4096, 128), FLOAT), Tensor(("N", 1), "int64", 4096), Tensor(("N", 128), FLOAT)), (256, 1 << 18),
         reads=None),
    Case("ScatterElements", "y = ScatterElements<axis=1>(a, b, c)",
         (FLOAT_ROWS, Tensor(("N", 1), "int64", 2048), Tensor(("N", 1), FLOAT))),
    Case("ScatterElements, add", 'y = ScatterElements<axis=1, reduction="add">(a, b, c)',
         (FLOAT_ROWS, Tensor(("N", 256), "int64", 2048), Tensor(("N", 256), FLOAT)), (16, 4096), reads=None, opset=18),
    Case("OneHot", "y = OneHot(a, d, v)", (Tensor(("N",), "int64", 4096),),
         constants={"d": 4096, "v": np.float32([0, 1])}),
    Case("ReduceSum, rows", "y = ReduceSum(a, x)", (ROWS,), constants={"x": [1]}),
    Case("ReduceSum, columns", "y = ReduceSum(a, x)", (FLOAT_ROWS,), constants={"x": [0]}),
    Case("ReduceMax, all", "y = ReduceMax(a)", (FLOAT_ROWS,)),
    Case("ReduceMean, short rows", "y = ReduceMean<axes=[3]>(a)", (HEADS,), (1, 256)),
    Case("ReduceMean, tokens", "y = ReduceMean<axes=[1]>(a)", (Tensor(("N", 128, 768)),), (1, 1365)),
    Case("ReduceL2", "y = ReduceL2<axes=[1]>(a)", (FLOAT_ROWS,)),
    Case("ArgMax, logits", "y = ArgMax<axis=1>(a)", (LOGITS,), (1, 1280)),
    Case("ArgMax, channels", "y = ArgMax<axis=1>(a)", (Tensor(("N", 21, 256, 256), FLOAT),), (1, 48)),
    Case("CumSum, rows", "y = CumSum(a, x)", (FLOAT_ROWS,), constants={"x": 1}),
    Case("CumSum, columns", "y = CumSum(a, x)", (Tensor(("N", 64, 4096), FLOAT),), (1, 256), {"x": 1}),
    Case("TopK, logits", "y, i = TopK(a, k)", (LOGITS,), (1, 256), {"k": [50]}, None),
    Case("TopK, experts", "y, i = TopK(a, k)", (Tensor(("N", 64), FLOAT),), constants={"k": [4]}, reads=None),
    Case("TopK, boxes", "y, i = TopK(a, k)", (Tensor(("N", 24000), FLOAT),), (1, 64), {"k": [300]}, None),
    _unary("Softmax"),
    Case("Softmax, scores", "y = Softmax(a)", (Tensor(("N", 12, 197, 197)),), (1, 288)),
    Case("Softmax, logits", "y = Softmax(a)", (LOGITS,), (1, 1280)),
    Case("LogSoftmax, logits", "y = LogSoftmax(a)", (LOGITS,), (1, 1280)),
    _image("Softmax, channels", "y = Softmax<axis=1>(a)"),
    Case("LayerNormalization", "y = LayerNormalization(a, w, w)", (Tensor(("N", 768)),), (128, 5 * LARGE),
         {"w": Tensor((768,))}),
    Case("RMSNormalization", "y = RMSNormalization(a, w)", (ROWS,), constants={"w": FEATURES}, opset=23),
    _image("BatchNormalization", "y = BatchNormalization(a, w, w, w, w)", w=CHANNELS),
    _image("InstanceNormalization", "y = InstanceNormalization(a, w, w)", w=CHANNELS),
    _image("MaxPool", "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)"),
    _image("AveragePool", "y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)"),
    _image("GlobalAveragePool", "y = GlobalAveragePool(a)"),
    Case("Resize, nearest", 'y = Resize(a, "", s)', (IMAGES,), (1, 48), {"s": np.float32([1, 1, 2, 2])}),
    Case("Resize, linear", 'y = Resize<mode="linear">(a, "", s)', (IMAGES,), (1, 48), {"s": np.float32([1, 1, 2, 2])}),
    Case("MatMul", "y = MatMul(a, w)", (Tensor(("N", 1024)),), constants={"w": Tensor((1024, 1024))}, reads=None),
    Case("MatMul, batched", "y = MatMul(a, b)", (Tensor(("N", 128, 64)), Tensor(("N", 64, 128))), (12, 4096),
         reads=None),
    Case("Gemm, float32", "y = Gemm<transB=1>(a, w, v)", (Tensor(("N", 1024), FLOAT),), (16, 8192),
         {"w": Tensor((1024, 1024), FLOAT), "v": Tensor((1024,), FLOAT)}, None),
    Case("Einsum", 'y = Einsum<equation="bqhd,bkhd->bhqk">(a, b)', (HEADS, HEADS), (1, 16), reads=None),
    _image("Conv, 3x3", "y = Conv<pads=[1,1,1,1]>(a, w)", None, w=Tensor((64, 64, 3, 3))),
    _image("Conv, depthwise", "y = Conv<pads=[1,1,1,1], group=64>(a, w)", w=Tensor((64, 1, 3, 3))),
    Case("Conv, float32", "y = Conv<pads=[1,1,1,1]>(a, w)", (Tensor(("N", 256, 28, 28), FLOAT),), (1, 64),
         {"w": Tensor((256, 256, 3, 3), FLOAT)}, None),
    Case("Conv, 1-D", "y = Conv<pads=[9,9], dilations=[3]>(a, w)", (Tensor((1, 128, "N"), FLOAT),), (400, 100000),
         {"w": Tensor((128, 128, 7), FLOAT)}, None),
    Case("ConvTranspose", "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(a, w)", (IMAGES,), (1, 32),
         {"w": Tensor((64, 64, 4, 4))}, None),
    Case("GridSample", "y = GridSample(a, b)", (Tensor(("N", 64, 64, 64), FLOAT), Tensor(("N", 64, 64, 2), FLOAT)),
         (1, 64), reads=None),
    Case("LSTM", 'y = LSTM<hidden_size=256, direction="bidirectional">(a, w, r)', (Tensor((200, "N", 256), FLOAT),),
         (1, 32), {"w": Tensor((2, 1024, 256), FLOAT), "r": Tensor((2, 1024, 256), FLOAT)}, None),
)  # fmt: skip
