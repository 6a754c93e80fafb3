"""Mends two ways in which `torch.compile` silently writes a view at the wrong offset.

Importing this imports the compiler, and gives Inductor a rule that it lacks. Without that, a view
whose offset depends on a dynamic size gets the offset 0: pytorch/pytorch#198068.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node


def _traced_offset(_view: object) -> object:
    offset = V.graph.current_node.meta["val"]
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset


lowerings.setdefault(torch.ops.aten.sym_storage_offset.default, _traced_offset)


def guard_offsets() -> None:
    """Tie the graph being traced to the offsets of those inputs that PyTorch assumes never move.

    Given written inputs that interleave, such as `kv[0].unbind(1)`, it passes the graph their base,
    and cuts that at the first call's offsets. Backends other than Inductor also find a written view
    of an input, such as `kv[0]`, by its first offset. Unguarded, `kv[1]` then means `kv[0]`.
    """
    output = InstructionTranslator.current_tx().output
    backend = getattr(output.compiler_fn, "_compiler_name", None)
    if _guard not in [getattr(each, "func", None) for each in output.register_finalizer_fns]:
        output.add_graph_finalizer(partial(_guard, views_move=backend in ("inductor", "eager")))


# So that Dynamo runs it while tracing, and does not trace it.
torch.compiler.assume_constant_result(guard_offsets)


def _guard(module: GraphModule, views_move: bool) -> None:
    touches = module.graph.find_nodes(op="call_function", target=torch.ops.kvgrove.touch.default)
    inputs, written = map(
        _by_storage, (module.graph.find_nodes(op="placeholder"), [n.args[0] for n in touches])
    )
    offsets = []
    for storage, nodes in inputs.items():
        if storage not in written:
            continue
        tensors = [node.meta["example_value"] for node in nodes]
        with tensors[0].fake_mode.shape_env.suppress_guards():
            interleaved = compute_overlapping_tensors(tensors, symbolic=True)
        viewed = not views_move and not set(written[storage]) <= set(nodes)
        for index, (node, tensor) in enumerate(zip(nodes, tensors, strict=True)):
            offset = tensor.storage_offset()  # the graph is given a symbolic one at each call
            if isinstance(offset, int) and (viewed or index in interleaved):
                source = node.meta["grapharg"].source
                checked = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
                install_guard(checked.make_guard(GuardBuilder.EQUALS_MATCH))
                offsets.append(offset)
    if offsets:  # the caches on disk ignore offsets too, unless the graph spells them out
        touches[0].args = (*touches[0].args[:2], str(offsets))
        module.recompile()


def _by_storage(nodes: Iterable[Node]) -> dict[torch.UntypedStorage, list[Node]]:
    groups = defaultdict(list)
    for node in nodes:
        if isinstance(value := node.meta.get("example_value"), torch.Tensor):
            groups[value.untyped_storage()].append(node)
    return dict(groups)
