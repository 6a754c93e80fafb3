"""A worker that lets vLLM's CUDA build run on a CPU, and notes what the backend is given."""

from unittest import mock

import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.worker.cpu_worker import CPUWorker

from kvgrove.integrations.vllm.backend import KvgroveBuilder

_build = KvgroveBuilder.build


def select_as_on_a_gpu(selected, attn_selector_config, num_heads=None):
    """The CPU platform would ignore --attention-backend, and validate nothing."""
    settings = attn_selector_config._asdict()
    hopper = DeviceCapability(9, 0)
    if reasons := selected.get_class().validate_configuration(device_capability=hopper, **settings):
        raise ValueError(", ".join(reasons))
    return selected.get_path()


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        with mock.patch.object(torch.ops._C, "init_cpu_memory_env", create=True):
            super().__init__(*args, **kwargs)
        type(current_platform).get_attn_backend_cls = staticmethod(select_as_on_a_gpu)
        notes = self._notes = []

        def build(builder, common_prefix_len, batch, fast_build=False):
            step = _build(builder, common_prefix_len, batch, fast_build)
            notes.extend(
                {
                    **shape._asdict(),
                    "block_table": batch.block_table_tensor.tolist(),
                    "seq_lens": batch.seq_lens.tolist(),
                    "query_start_loc": batch.query_start_loc.tolist(),
                    "slot_mapping": batch.slot_mapping.tolist(),
                    "tokens_saved": plan.stats.attended - plan.stats.distinct,
                }
                for shape, plan in step.plans.items()
            )
            return step

        KvgroveBuilder.build = build

    def notes(self):
        """One for each plan made so far."""
        return self._notes
