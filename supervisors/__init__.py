"""Supervision trees, with OTP's semantics.

tree = Supervisor.spec(Key("app", "root"), [ChildSpec(Counter, Key("app", "counter"))])
async with supervise(tree, registry) as root:
    worker = await start_child(root, ChildSpec(Worker, Key("app", "worker")))
"""

from supervisors._base import BaseSupervisor, TooManyRestarts
from supervisors._child import ChildError
from supervisors._dynamic import DynamicSupervisor
from supervisors._portal import Portal, PortalClosed
from supervisors._requests import (
    count_children,
    delete_child,
    recycle_child,
    restart_child,
    start_child,
    terminate_child,
    which_children,
)
from supervisors._restarts import Backoff, RestartBudget
from supervisors._root import start_link, supervise
from supervisors._spec import ChildSpec
from supervisors._supervisor import Supervisor
from supervisors._task_map import map_tasks
from supervisors._tasks import TaskHandle, TaskResult, TaskSupervisor, async_task, run_task, start_task, task_spec

__all__ = [
    "Backoff",
    "BaseSupervisor",
    "ChildError",
    "ChildSpec",
    "DynamicSupervisor",
    "Portal",
    "PortalClosed",
    "RestartBudget",
    "Supervisor",
    "TaskHandle",
    "TaskResult",
    "TaskSupervisor",
    "TooManyRestarts",
    "async_task",
    "count_children",
    "delete_child",
    "map_tasks",
    "recycle_child",
    "restart_child",
    "run_task",
    "start_child",
    "start_link",
    "start_task",
    "supervise",
    "task_spec",
    "terminate_child",
    "which_children",
]
