"""A worker that lets vLLM's CUDA build run on a CPU, and notes what the backend is given."""

from unittest import mock

import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.worker.cpu_worker import CPUWorker

from kvgrove.integrations.vllm.planning import StepPlanner

_plan, _replan = StepPlanner.plan, StepPlanner.replan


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
        self._notes = []

        def plan(planner, batch, count=None):
            step = _plan(planner, batch, count)
            self._note(step, slot_mapping=batch.slot_mapping.tolist())
            return step

        def replan(planner, step):
            _replan(planner, step)
            self._note(step, replanned=True)

        StepPlanner.plan, StepPlanner.replan = plan, replan

    def _note(self, step, **more):
        self._notes.extend(
            {
                **shape._asdict(),
                "block_table": step.rows.table.tolist(),
                "seq_lens": step.rows.seq_lens.tolist(),
                "query_start_loc": step.rows.starts.tolist(),
                "causal": step.causal,
                "tokens_saved": plan.stats.attended - plan.stats.distinct,
                **more,
            }
            for shape, plan in step.plans.items()
        )

    def notes(self):
        """One for each plan made so far."""
        return self._notes
