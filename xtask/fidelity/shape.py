"""Writes one of the well-known architectures, with the settings of a published run that belong in the model's file."""

import argparse
import runpy

import onnx


def take_bytes(graph: onnx.GraphProto) -> None:
    """Has the first input come as uint8, and be cast on the device."""
    first, user = graph.input[0], next(node for node in graph.node if graph.input[0].name in node.input)
    place = {each.name: each.i for each in user.attribute if each.name.startswith("__")}
    cast = onnx.helper.make_node("Cast", ["bytes"], [first.name], name="Cast", to=onnx.TensorProto.FLOAT, **place)
    graph.node.insert(0, cast)
    first.name = "bytes"
    first.type.tensor_type.elem_type = onnx.TensorProto.UINT8


def limit_memory(graph: onnx.GraphProto, proportions: list[float]) -> None:
    """Gives each node the memory proportion of its IPU."""
    for node in graph.node:
        ipu = next((each.i for each in node.attribute if each.name == "__ipu_number"), 0)
        node.attribute.append(onnx.helper.make_attribute("__available_memory", proportions[ipu]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", help="the script that has the architectures")
    parser.add_argument("name")
    parser.add_argument("file")
    parser.add_argument("--split", help="layers on each IPU, such as 3+7+7+7")
    parser.add_argument("--proportions", help="one for each IPU, such as 0.15+0.25+0.25+0.25")
    parser.add_argument("--uint8", action="store_true")
    args = parser.parse_args()

    shapes = runpy.run_path(args.shapes)
    model = onnx.load(shapes["write"](shapes["SHAPES"][args.name], args.file, args.split))
    if args.uint8:
        take_bytes(model.graph)
    if args.proportions:
        limit_memory(model.graph, [float(share) for share in args.proportions.split("+")])
    onnx.save(model, args.file)


if __name__ == "__main__":
    main()
