"""Carry the checks of `torch.linalg` through tracing, which would drop them or tie them to an effect token."""

import torch
from torch import Tensor, fx

aten = torch.ops.aten

_LINALG_FAILED = " could not factor its matrix"


def assert_linalg_succeeded(info: Tensor, api_name: str, *, is_matrix: bool) -> None:
    """torch 2.9 drops its own check as dead code, but keeps an assertion. `unwrap_linalg_checks` changes it back."""
    aten._assert_async.msg((info == 0).all(), f"{api_name}{_LINALG_FAILED}")


def unwrap_linalg_checks(module: fx.GraphModule) -> None:
    """Make each `_linalg_check_errors` a plain call, which lowers, and in eager raises `LinAlgError`."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_async.msg):
        passed, message = node.args
        if message.endswith(_LINALG_FAILED):
            (is_zero,) = passed.all_input_nodes
            (info,) = is_zero.all_input_nodes
            node.target, node.args = aten._linalg_check_errors.default, (info, message.removesuffix(_LINALG_FAILED))
            node.kwargs = {"is_matrix": info.meta["val"].ndim == 0}
            for unused in (passed, is_zero):
                if not unused.users:
                    graph.erase_node(unused)
    # Newer torch wraps it in `with_effects`, whose token is no tensor and so cannot enter a program.
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        token, op, *args = node.args
        if op is aten._linalg_check_errors.default:
            for user in list(node.users):
                user.replace_all_uses_with(token)
                graph.erase_node(user)
            node.target, node.args, node.meta["val"] = op, tuple(args), None
