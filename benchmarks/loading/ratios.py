"""Pack the matrices of published checkpoints, hold their products to the raw bits, and write the ratios as JSON."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper

import cudaep
from benchmarks.progress import save
from benchmarks.results import Record

REPOSITORIES = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TYPES = {"BF16": onnx.TensorProto.BFLOAT16, "F16": onnx.TensorProto.FLOAT16, "F32": onnx.TensorProto.FLOAT}


def products(path: Path) -> onnx.ModelProto:
    """A product of one token with each matrix, which stays where it lies in the safetensors file."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    graph = helper.make_graph([], "products", [], [])
    for name, entry in header.items():
        if len(entry.get("shape", ())) == 2:
            weight = graph.initializer.add(name=name, data_type=TYPES[entry["dtype"]], dims=entry["shape"])
            weight.data_location = onnx.TensorProto.EXTERNAL
            weight.external_data.add(key="location", value=path.name)
            weight.external_data.add(key="offset", value=str(start + entry["data_offsets"][0]))
            graph.input.append(helper.make_tensor_value_info(f"x {name}", weight.data_type, [1, weight.dims[1]]))
            graph.node.append(helper.make_node("Gemm", [f"x {name}", name], [f"y {name}"], transB=1))
            graph.output.append(helper.make_empty_tensor_value_info(f"y {name}"))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def measure(repository: str) -> Record:
    path = Path(hf_hub_download(repository, "model.safetensors")).resolve()
    model, answers, metrics = products(path), {}, {}
    for compression in "off", "always":
        with cudaep.Session(model, data_folder=path.parent, weight_compression=compression) as session:
            rng = np.random.default_rng(0)
            feeds = {info.name: rng.standard_normal(info.shape).astype(info.dtype) for info in session.inputs}
            answers[compression] = [array.tobytes() for array in session.run(feeds).values()]
            metrics[compression], dtype = session.metrics(), session.inputs[0].dtype
    raw, packed = metrics["off"], metrics["always"]
    return {
        "name": repository,
        "dtype": str(dtype),
        "raw_bytes": raw.resident_bytes,
        "held_bytes": packed.resident_bytes,
        "bits": 8 * dtype.itemsize / packed.compression_ratio,
        "loads": packed.loaded_bytes / raw.loaded_bytes,
        "same_bits": answers["off"] == answers["always"],
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loading.ratios", description=__doc__)
    parser.add_argument(
        "repositories", nargs="*", default=REPOSITORIES, help="on Hugging Face, with one safetensors file"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", default=Path(__file__).with_name("results.json"))
    args = parser.parse_args()
    records = [measure(repository) for repository in args.repositories]
    save({"ratios": records}, args.output)
    print(*records, sep="\n")
    return not all(record["same_bits"] for record in records)


if __name__ == "__main__":
    sys.exit(main())
