"""Each Triton launch in plain PyTorch, with the same arguments. Tests compare the two."""

import numpy as np
import torch

from scaffold.workers.engine import loading
from scaffold.workers.engine.gpu import experts, fused
from scaffold.workers.engine.gpu.attention import TableKernel
from scaffold.workers.engine.gpu.kernels import SECTIONS
from scaffold.workers.engine.model.attention import PlainKernel
from scaffold.workers.engine.model.decoder import gate
from scaffold.workers.engine.model.plan import Plan


def install(monkeypatch):
    monkeypatch.setattr(loading, "compact", lambda *_, **__: None)  # A GPU's weights stay tensors.
    monkeypatch.setattr(TableKernel, "store", store)
    monkeypatch.setattr(TableKernel, "attend", attend)
    monkeypatch.setattr(fused, "add_and_norm", add_and_norm)
    monkeypatch.setattr(fused, "rotate_and_store", rotate_and_store)
    monkeypatch.setattr(fused, "gate", gate)
    monkeypatch.setattr(experts, "grouped_linear", grouped_linear)


def plan_of(kernel):
    table = kernel.table.cpu().numpy()
    starts = table[kernel.first :]
    found = {name: table[starts[nth] : starts[nth + 1]] for nth, name in enumerate(SECTIONS)}
    return Plan(**found | {"blocks": found["blocks"].reshape(-1, 5)}, window=kernel.window)


def store(kernel, key, value, pool):
    pool[plan_of(kernel).slot_mapping.tolist()] = torch.cat([key, value], 2)


def attend(kernel, query, pool, softmax):
    plan = plan_of(kernel)
    assert len(plan.rows) <= kernel.parts
    key, value = pool[plan.slot_mapping.tolist()].tensor_split([query.shape[2]], 2)
    output = PlainKernel(plan, pool.device)(query, key, value, pool, softmax)
    output[np.flatnonzero(np.diff(plan.bounds) == 0).tolist()] = 0  # Rows of padding.
    return output


def add_and_norm(hidden, addend, scale, norm):
    return norm(hidden.add_(addend, alpha=scale))


def rotate_and_store(decoder, layer, qkv, turns, kernel, pool):
    query, key, value = decoder.split_heads(layer, qkv, turns)
    store(kernel, key, value, pool)
    return query


def grouped_linear(x, weights, bias, routes):
    rows = torch.arange(len(routes.order), device=x.device)
    expert = torch.searchsorted(routes.bounds, routes.order.argsort(), right=True) - 1
    known = expert.clamp(max=len(weights) - 1)
    result = (x[rows // (len(rows) // len(x)), :, None].float() * weights[known]).sum(1)
    result += 0 if bias is None else bias[known]
    return (result * (expert == known)[:, None]).to(x.dtype)
