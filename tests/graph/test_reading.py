import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from cudaep.errors import ModelError, UnsupportedError
from cudaep.graph.files import File
from cudaep.graph.model import TensorInfo
from cudaep.graph.read import identity, open_model

WEIGHT = np.arange(6000, dtype=np.float32).reshape(60, 100)


def value(name, shape=None):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def model_of(nodes, initializers=(), inputs=("x",), outputs=("y",), **fields):
    graph = helper.make_graph(nodes, "g", [value(n) for n in inputs], [value(n) for n in outputs], initializers)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, opset_imports=opsets, **fields)


def adding(tensor):
    return model_of([make_node("Add", ["x", "w"], ["y"])], [tensor])


@pytest.fixture
def proto():
    nodes = [
        make_node("Constant", [], ["c"], value=numpy_helper.from_array(-WEIGHT)),
        make_node("Sum", ["x", "w", "c"], ["y"]),
    ]
    return model_of(nodes, [numpy_helper.from_array(WEIGHT, "w")])


@pytest.mark.parametrize("form", ["str", "path", "home", "folder", "bytes", "bytearray", "memoryview", "proto", "ir"])
def test_every_form_gives_the_same_model(form, proto, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path, data = tmp_path / "m.onnx", proto.SerializeToString()
    path.write_bytes(data)
    forms = {"str": str(path), "path": path, "home": "~/m.onnx", "folder": tmp_path, "proto": proto}
    forms |= {"bytes": data, "bytearray": bytearray(data), "memoryview": memoryview(data)}
    graph = pytest.importorskip("onnx_ir").from_proto(proto) if form == "ir" else forms[form]
    opened = open_model(graph)
    np.testing.assert_array_equal(opened.model.constants["w"].read(), WEIGHT)
    np.testing.assert_array_equal(opened.model.constants["c"].read(), -WEIGHT)
    assert [(node.name, node.op, node.opset) for node in opened.model.nodes] == [("y", "Sum", 17)]
    assert not opened.changed()
    assert {identity(graph): 1}[identity(graph)]


def test_embedded_weights_are_ranges_of_the_file(proto, tmp_path):
    onnx.save(proto, tmp_path / "m.onnx")
    constants = open_model(tmp_path / "m.onnx").model.constants
    assert all(isinstance(stored.source, File) for stored in constants.values())
    assert constants["w"].offset == proto.SerializeToString().index(WEIGHT.tobytes())


def test_reading_does_not_import_onnx_ir(proto, tmp_path):
    onnx.save(proto, tmp_path / "m.onnx")
    code = "import sys, cudaep.graph.read as r; r.open_model(sys.argv[1]); print('onnx_ir' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).strip() == "False"


def test_identity_follows_content_and_the_working_folder(proto, tmp_path, monkeypatch):
    before, data = identity(proto), bytearray(proto.SerializeToString())
    proto.graph.initializer[0].raw_data = (WEIGHT + 1).tobytes()
    assert identity(proto) != before
    before = identity(data)
    data[5000] ^= 1
    assert identity(data) != before
    monkeypatch.chdir(tmp_path)
    assert identity("m.onnx") == identity(tmp_path / "m.onnx")


def test_a_folder_prefers_the_usual_names_and_lists_the_rest(proto, tmp_path):
    with pytest.raises(ModelError, match=r"holds no \.onnx file"):
        open_model(tmp_path)
    (tmp_path / "onnx").mkdir()
    onnx.save(proto, tmp_path / "a.onnx")
    only = open_model(tmp_path)
    onnx.save(proto, tmp_path / "onnx/b.onnx")
    assert only.changed()
    with pytest.raises(ModelError, match=r"a\.onnx, onnx/b\.onnx"):
        open_model(tmp_path)
    for name in ("onnx/model.onnx", "model.onnx"):
        onnx.save(proto, tmp_path / name)
        assert open_model(tmp_path).model.constants["w"].source.path == str(tmp_path / name)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"PK\x03\x04" + bytes(40), "PyTorch"),
        (b'\x10\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
        (b"\x14\0\0\0ORTM" + bytes(40), "ORT format"),
        (b"plain words", "not an ONNX model"),
        (bytes(4096), "not an ONNX model"),
    ],
)
def test_other_files_are_named(data, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(data)
    for graph in (tmp_path / "m.onnx", data):
        with pytest.raises(ModelError, match=message):
            open_model(graph)


def test_missing_files_and_other_objects_are_refused(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        open_model(tmp_path / "m.onnx")
    for call in (open_model, identity):
        with pytest.raises(ModelError, match="from a dict"):
            call({})


def test_every_truncation_is_noticed():
    proto = adding(numpy_helper.from_array(WEIGHT[:3], "w"))
    del proto.opset_import[1]
    data = proto.SerializeToString()
    for size in range(2, len(data)):
        with pytest.raises(ModelError, match="truncated"):
            open_model(data[:size])


def test_damage_gives_a_model_or_a_model_error():
    nodes = [make_node("Constant", [], ["c"], value_ints=[1, 2]), make_node("Sum", ["x", "w", "c"], ["y"], mode="a")]
    data = model_of(nodes, [helper.make_tensor("w", TensorProto.FLOAT16, [2], [1, 2])]).SerializeToString()
    random, refused = np.random.default_rng(0), 0
    for _ in range(3000):
        damaged = bytearray(data)
        damaged[random.integers(len(data))] = random.integers(256)
        try:
            open_model(damaged)
        except ModelError:
            refused += 1
    assert 1000 < refused < 3000


@pytest.mark.parametrize(
    "dtype", ["f2", "f4", "f8", "i1", "u2", "i8", "u8", "?", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
def test_typed_fields_are_read(dtype):
    array = np.array([[0, 1, 2], [3, 4, 5]]).astype(dtype)
    tensor = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array.ravel())
    assert not tensor.raw_data
    read = open_model(adding(tensor)).model.constants["w"].read()
    assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float4_e2m1fn])
def test_packed_types_read_as_a_byte_each(dtype):
    array = (np.arange(5001) % 3).astype(dtype)
    stored = open_model(adding(numpy_helper.from_array(array, "w")).SerializeToString()).model.constants["w"]
    assert stored.read().tobytes() == array.tobytes()


def test_strings_keep_their_dtype():
    array = np.array(["a", "bc"], object)
    stored = open_model(adding(numpy_helper.from_array(array, "w")).SerializeToString()).model.constants["w"]
    assert (stored.dtype, stored.shape) == (array.dtype, array.shape)
    with pytest.raises(UnsupportedError, match="'w'"):
        stored.read()


SPARSE = [
    helper.make_sparse_tensor(numpy_helper.from_array(np.float32([5, 7])), numpy_helper.from_array(indices), [2, 2])
    for indices in (np.int64([1, 2]), np.int64([[0, 1], [1, 0]]))
]


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [
        ({"value_float": 1.5}, np.float32(1.5)),
        ({"value_floats": [1.5, 2]}, np.float32([1.5, 2])),
        ({"value_int": 2**60 + 1}, np.int64(2**60 + 1)),
        ({"value_ints": [1, -2]}, np.int64([1, -2])),
        ({"value_string": "a"}, np.array("a", object)),
        ({"value_strings": ["a", "b"]}, np.array(["a", "b"], object)),
        *(({"sparse_value": sparse}, np.float32([[0, 5], [7, 0]])) for sparse in SPARSE),
    ],
)
def test_constant_nodes_become_constants(attribute, expected):
    model = open_model(model_of([make_node("Constant", [], ["y"], **attribute)])).model
    stored = model.constants["y"]
    assert (model.nodes, stored.dtype, stored.shape) == ((), expected.dtype, expected.shape)
    assert expected.dtype == object or stored.read().tobytes() == expected.tobytes()


def test_nodes_are_sorted_and_unneeded_things_are_dropped():
    nodes = [
        make_node("Neg", ["x"], ["b"]),
        make_node("Clip", ["a", "", "b"], ["y"], domain="ai.onnx"),
        make_node("Neg", ["unused"], ["dead"]),
        make_node("Neg", ["w"], ["a"]),
    ]
    initializers = [numpy_helper.from_array(WEIGHT, name) for name in ("w", "unused")]
    model = open_model(model_of(nodes, initializers, inputs=("x", "w"))).model
    assert [(node.name, node.domain) for node in model.nodes] == [("b", ""), ("a", ""), ("y", "")]
    assert list(model.constants) == ["w"]
    assert [info.name for info in model.inputs] == ["x"]


def test_a_long_reversed_chain_is_sorted():
    nodes = [make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(3000))]
    model = open_model(model_of(nodes, inputs=["v0"], outputs=["v3000"])).model
    assert [node.name for node in model.nodes] == [f"v{i + 1}" for i in range(3000)]


def test_what_a_subgraph_reads_is_kept():
    branch = helper.make_graph([make_node("Add", ["a", "w"], ["z"])], "branch", [], [value("z")])
    nodes = [make_node("If", ["x"], ["y"], then_branch=branch, else_branch=branch), make_node("Neg", ["x"], ["a"])]
    model = open_model(model_of(nodes, [numpy_helper.from_array(WEIGHT, "w")])).model
    assert [node.op for node in model.nodes] == ["Neg", "If"]
    assert list(model.constants) == ["w"]


def test_functions_are_inlined():
    body = [make_node("Constant", [], ["two"], value_float=2.0), make_node("Mul", ["a", "two"], ["b"])]
    double = helper.make_function("local", "Double", ["a"], ["b"], body, [helper.make_opsetid("", 17)])
    nodes = [make_node("Double", ["w"], ["t"], domain="local"), make_node("Double", ["t"], ["y"], domain="local")]
    proto = model_of(nodes, [numpy_helper.from_array(WEIGHT, "w")], functions=[double])
    model = open_model(proto.SerializeToString()).model
    products = [node for node in model.nodes if node.op != "Identity"]
    assert [(node.op, node.inputs[0]) for node in products] == [("Mul", "w"), ("Mul", "t")]
    assert model.constants[products[1].inputs[1]].read() == 2
    np.testing.assert_array_equal(model.constants["w"].read(), WEIGHT)


def test_attributes_and_declarations_are_plain_values():
    proto = model_of([make_node("Op", ["x"], ["y"], i=1, f=0.5, s="a", ints=[1, 2], strings=["b"])])
    proto.graph.input[0].CopyFrom(value("x", ["batch", -1, None, 0, 3]))
    model = open_model(proto).model
    assert model.nodes[0].attributes == {"i": 1, "f": 0.5, "s": "a", "ints": (1, 2), "strings": ("b",)}
    assert model.inputs == (TensorInfo("x", np.dtype("f4"), ("batch", None, None, 0, 3)),)
    assert model.outputs[0].shape is None


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (model_of([make_node("Neg", ["q"], ["y"])]), "node 'y' reads 'q', which no input"),
        (model_of([]), "outputs name 'y'"),
        (model_of([], outputs=()), "no outputs"),
        (model_of([make_node("Neg", ["a"], ["y"]), make_node("Neg", ["y"], ["a"])]), "cycle"),
        (model_of([make_node("Neg", ["x"], ["y"])] * 2), "'y' is defined twice"),
        (model_of([], inputs=("y", "y")), "'y' is defined twice"),
        (model_of([make_node("Neg", ["x"], ["y"], domain="other")]), "imports no opset"),
        (model_of([make_node("Constant", [], ["y"])]), "one value attribute"),
        (adding(TensorProto(name="w", data_type=1, dims=[-1, -1], raw_data=bytes(4))), "negative dimension"),
        (adding(TensorProto(name="w", data_type=1, dims=[3], raw_data=bytes(4000))), "'w': it has 4000 bytes"),
        (adding(TensorProto(name="w", data_type=1, dims=[3], float_data=[1])), "does not fit the shape"),
        (adding(TensorProto(name="w", data_type=999)), "element type"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_broken_graphs_are_refused(proto, message):
    with pytest.raises(ModelError, match=message):
        open_model(proto.SerializeToString())


def test_an_initializer_may_be_repeated_only_with_its_values():
    proto = adding(TensorProto(name="w", data_type=1, dims=[1], float_data=[3]))
    proto.graph.initializer.add(name="w", data_type=1, dims=[1], raw_data=np.float32(3).tobytes())
    assert open_model(proto.SerializeToString()).model.constants["w"].read().tolist() == [3]
    proto.graph.initializer.add(name="w", data_type=1, dims=[1], float_data=[4])
    with pytest.raises(ModelError, match=r"'w' is defined twice .* different values"):
        open_model(proto.SerializeToString())
