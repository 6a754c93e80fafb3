"""Importing this gives Inductor a rule that it lacks: pytorch/pytorch#198068.

Without it, a written view whose offset depends on a dynamic size silently gets the offset 0.
"""

import torch
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V


def _traced_offset(_view: object) -> object:
    offset = V.graph.current_node.meta["val"]
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset


lowerings.setdefault(torch.ops.aten.sym_storage_offset.default, _traced_offset)
