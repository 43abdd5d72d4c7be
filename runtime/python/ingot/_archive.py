"""Writes as much of a .pt2 archive as the compiler reads.

`torch.export.save` takes several times as long: it copies the graph only to check it, and pickles
the weights only to drop the result. It also saves a GPU's storage wrongly unless one of the tensors
in it is all of it, which is not so of a recurrent layer's weights.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.utils import _pytree


def _named(call: Any) -> Any:
    """Results that are nested in a type with no name in archives, as `max`'s are, get numbers."""
    tree = call.signature.out_spec
    try:
        _pytree.treespec_dumps(tree)
    except (NotImplementedError, TypeError):
        tree = _pytree.tree_structure([0] * tree.num_leaves)
    return dataclasses.replace(call, signature=dataclasses.replace(call.signature, out_spec=tree))


def _described(program: Any) -> dict[str, Any]:
    calls = [_named(program.module_call_graph[0])]
    serializer = serialize.GraphModuleSerializer(program.graph_signature, calls)
    return {
        "schema_version": schema.SchemaVersion(*schema.SCHEMA_VERSION),
        "graph_module": serializer.serialize(program.graph_module),
        "range_constraints": serialize.serialize_range_constraints(program.range_constraints),
        "guards_code": program._guards_code,
    }


def _add_json(archive: Any, name: str, value: Any) -> None:
    text = serialize._to_json_bytes(value)
    archive.write_record(f"{name}.json", text, len(text))


def _add_tensors(archive: Any, kind: str, tensors: Mapping[str, Any]) -> None:
    """A tensor with no plain contents is only described, for the compiler to refuse by name."""
    paths: dict[Any, str] = {}
    config: dict[str, dict[str, Any]] = {}
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            continue
        plain = type(x.data) is torch.Tensor
        config[name] = {"path_name": f"absent {name}", "use_pickle": not plain}
        config[name]["tensor_meta"] = serialize.serialize_tensor_meta(x)
        if plain and x.layout == torch.strided and not x.is_meta:
            path = paths.setdefault(x.untyped_storage(), f"{kind}_{len(paths)}")
            config[name]["path_name"] = path
    for storage, path in paths.items():
        archive.write_record(f"data/{kind}/{path}", storage.cpu(), storage.nbytes())
    _add_json(archive, f"data/{kind}/model_{kind}_config", {"config": config})


def write(program: Any, path: Path) -> None:
    archive = torch._C.PyTorchFileWriter(str(path), False)  # the compiler reads no checksums
    _add_json(archive, "models/model", _described(program))
    _add_tensors(archive, "weights", program.state_dict)
    _add_tensors(archive, "constants", program.constants)
    archive.write_end_of_file()
