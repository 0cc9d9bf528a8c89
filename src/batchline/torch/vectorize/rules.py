"""Every operation that a vectorised method may use, and the rule that batches it.

An operation is a function, a method (".name()") or an attribute (".name") of an array, a tensor, a
number or a plain container. It must have no side effects and draw no random numbers. To allow one
more, add it to the line of the rule whose docstring describes it.
"""

import operator
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from batchline.torch.vectorize import arithmetic, containers, conversions, indexing, shapes, texts
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import NUMBERS, TENSOR_CLASSES, Call, Value

Rule: TypeAlias = Callable[[Program, Call], Value]


def _of(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


def _methods(names: str) -> list[str]:
    return [f".{name}()" for name in names.split()]


_TABLE: dict[Rule, list[Any]] = {
    indexing.indexes: [operator.getitem],
    conversions.converts: [
        *NUMBERS,
        *_of(torch, "tensor as_tensor from_numpy clone"),
        *_of(np, "array asarray ascontiguousarray copy"),
        *_methods("float double half long int short char byte bool to type astype"),
        *_methods("item numpy clone copy detach contiguous cpu"),
    ],
    conversions.fills: [*_of(torch, "ones_like zeros_like"), *_of(np, "ones_like zeros_like")],
    conversions.constructs: TENSOR_CLASSES,
    conversions.creates: [
        *_of(torch, "zeros ones full arange"),
        *_of(np, "zeros ones full arange"),
    ],
    shapes.rearranges: [
        ".T",
        *_methods("unsqueeze squeeze reshape flatten ravel permute transpose t swapaxes"),
        *_methods("flip repeat expand"),
        *_of(torch, "unsqueeze squeeze reshape flatten permute transpose flip"),
        *_of(np, "expand_dims squeeze reshape ravel transpose swapaxes moveaxis tile"),
    ],
    shapes.views: _methods("view"),
    shapes.joins: [*_of(torch, "cat stack"), *_of(np, "concatenate stack hstack vstack")],
    shapes.measures: [".shape", ".ndim", ".dtype", *_methods("size dim numel")],
    arithmetic.calculates: _of(operator, "add sub mul truediv floordiv mod"),
    arithmetic.compares: _of(operator, "eq ne lt le gt ge"),
    arithmetic.negates: [operator.neg],
    arithmetic.folds: [operator.pow, range, min, max, abs],
    texts.treats: [str, format, os.path.join, os.path.basename, *_methods(texts.METHODS)],
    containers.loops: [tuple, list, zip, enumerate],
    containers.builds_dict: [dict],
    containers.views_dict: _methods("items keys values"),
    containers.appends: _methods("append"),
    containers.updates: _methods("update"),
    containers.contains: [operator.contains],
    containers.counts: [len],
    containers.checks_type: [isinstance, torch.is_tensor],
    containers.checks_callable: [callable],
    containers.inherits: [super],
    containers.gets: _methods("get pop"),
    containers.looks_up: [getattr, hasattr],
}

# Functions are found by identity, so a shadowed name is never taken for the real thing.
_RULES = {
    operation if isinstance(operation, str) else id(operation): rule
    for rule, operations in _TABLE.items()
    for operation in operations
}


def for_function(function: Any) -> Rule | None:
    return _RULES.get(id(function))


def for_member(member: str) -> Rule | None:
    return _RULES.get(member)


def makes_arrays(function: Any) -> bool:
    is_converter = for_function(function) in (conversions.converts, conversions.constructs)
    return is_converter and function not in NUMBERS
