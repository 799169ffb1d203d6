"""Make what a module holds in plain attributes follow it, through `.to()` and DataParallel.

Some things cannot be registered without breaking the code around them: a list of tensors must stay
a list, and a frozen teacher must stay out of `parameters()`. Their owner gets two methods
overridden on the instance, so its class and its `forward` remain as they were.

Pickles of adopted models name `convert_all`, `replicate_all` and `replace_member`, and older ones
look for `Override` here: keep them importable.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samedevice.compat import modules as internals
from samedevice.compat.modules import plain_attributes, registered_members
from samedevice.objects.hidden import MEMBER_TYPES, Survey
from samedevice.objects.nest import Nest, Replacements
from samedevice.objects.overrides import Override as Override
from samedevice.objects.overrides import drop_overrides, override
from samedevice.objects.views import ViewOf, convert_together, find_bases, overlapping_groups
from samedevice.objects.walk import Node, is_a, walk

Convert = Callable[[Tensor], Tensor]

_PENDING_HOOK = "_samedevice_pending_hook"


def make_attributes_follow(module: nn.Module) -> None:
    override(module, internals.CONVERT_METHOD, convert_all)
    override(module, internals.REPLICATE_METHOD, replicate_all)


class Attributes:
    """The plain attributes of some of a model's modules, down to their layers and tensors."""

    def __init__(self, survey: Survey, modules: Iterable[nn.Module], also: Iterable[int] = ()):
        stops = survey.outsiders.union(also)
        self._before = [(module, plain_attributes(module)) for module in modules]
        self.nest = Nest(
            [dict(attributes) for _, attributes in self._before],
            is_leaf=lambda value: is_a(value, MEMBER_TYPES) or id(value) in stops,
        )

    def update(self, replacements: Replacements) -> None:
        self._store(self.nest.update(replacements), {})

    def copy_to_replicas(self, twins: Replacements) -> None:
        self._store(self.nest.copy(twins), twins)

    def _store(self, after: list[dict[str, Any]], twins: Replacements) -> None:
        for (module, old), new in zip(self._before, after, strict=True):
            changed = {name: value for name, value in new.items() if value is not old[name]}
            twins.get(id(module), module).__dict__.update(changed)


def hidden_views(survey: Survey) -> dict[int, ViewOf]:
    """By id, the hidden tensors that are views of others in the model, like `self.fc.weight.T`."""
    plain = [h.value for h in survey.hidden if type(h.value) is Tensor]
    parameters = [h.value for h in survey.hidden if isinstance(h.value, nn.Parameter)]
    return find_bases(plain, [*_registered_tensors(survey).values(), *parameters])


def hidden_overlaps(survey: Survey, views: dict[int, ViewOf]) -> list[list[Tensor]]:
    """The groups of hidden tensors that overlap, although none is a view of another."""
    ours = (h.value for h in survey.hidden if not internals.converts_own_tensors(h.owner))
    return [*overlapping_groups(t for t in ours if type(t) is Tensor and id(t) not in views)]


def replace_member(owner: nn.Module, old: Any, new: Any) -> None:
    """Put `new` wherever the plain attributes of `owner` hold `old`."""
    Attributes(Survey(owner), [owner]).update({id(old): new})


@contextmanager
def keeping_aliases(survey: Survey) -> Iterator[Replacements]:
    """Point plain attributes at whatever takes the place of a registered tensor in this block.

    The block adds replacements of its own to the dictionary that it is given.
    """
    before = _registered_tensors(survey)
    views = hidden_views(survey)
    addresses = {key: view.base.data_ptr() for key, view in views.items()}
    replacements: Replacements = {}
    yield replacements
    for place, new in _registered_tensors(survey).items():
        if (old := before.get(place, new)) is not new:
            replacements.setdefault(id(old), new)
    for hidden in survey.hidden:
        if isinstance(hidden.value, Tensor) and (view := views.get(id(hidden.value))):
            base = replacements.get(id(view.base), view.base)
            if base.data_ptr() != addresses[id(hidden.value)]:
                replacements[id(hidden.value)] = view.retake(hidden.value, base)
    Attributes(survey, (node.value for node in survey.modules)).update(replacements)


@contextmanager
def converting_hidden(model: nn.Module, convert: Convert) -> Iterator[None]:
    """Convert the hidden members in place, once the block has converted the registered ones."""
    survey = Survey(model)
    views = hidden_views(survey)
    overlaps = hidden_overlaps(survey, views)
    with keeping_aliases(survey) as replacements:
        yield
        for group in overlaps:
            replacements |= convert_together(group, convert)
        for hidden in survey.hidden:
            member = hidden.value
            if isinstance(member, nn.Module):
                internals.convert_registered(member, _RegisteredOnly(convert))
            elif id(member) in views or id(member) in replacements:
                continue  # taken anew from its base, or converted with its group
            elif isinstance(member, nn.Parameter):
                replacements[id(member)] = _convert_parameter(member, convert)
            elif member.requires_grad and member.is_leaf:
                replacements[id(member)] = _convert_leaf(member, convert)
            elif not internals.converts_own_tensors(hidden.owner):
                replacements[id(member)] = convert(member)


def convert_all(module: nn.Module, fn: Convert, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the method behind `.to()`. The outermost module does the work for all."""
    convert_registered = partial(getattr(type(module), internals.CONVERT_METHOD), module)
    recurse = args[0] if args else kwargs.get("recurse", True)
    if type(fn) is _RegisteredOnly or not recurse:
        return convert_registered(fn, *args, **kwargs)
    with converting_hidden(module, fn):
        return convert_registered(_RegisteredOnly(fn), *args, **kwargs)


def replicate_all(module: nn.Module) -> nn.Module:
    """Stands in for DataParallel's copy. The replica has no device yet, so finish at its call."""
    replica = _blank_replica(module)
    hook = internals.add_private_pre_hook(replica, partial(_finish_replica, module))
    vars(replica)[_PENDING_HOOK] = hook
    return replica


class _RegisteredOnly(partial[Tensor]):
    """A conversion whose caller sees to the hidden members."""


def _registered_tensors(survey: Survey) -> dict[tuple[Node, str], Tensor]:
    return {
        (node, name): member
        for node in survey.modules
        for name, member in registered_members(node.value)
        if isinstance(member, Tensor)
    }


def _convert_parameter(parameter: nn.Parameter, convert: Convert) -> Any:
    """Leave it to PyTorch, which works in place if it can, since an optimizer may hold it."""
    holder = nn.ParameterList([parameter])
    internals.convert_registered(holder, convert)
    return holder[0]


def _convert_leaf(leaf: Tensor, convert: Convert) -> Tensor:
    """Convert a tensor that is trained like a parameter as if it were one."""
    proxy = nn.Parameter(leaf)
    proxy.grad = leaf.grad
    converted: Tensor = _convert_parameter(proxy, convert)
    if converted is not proxy:
        return converted.detach().requires_grad_()
    leaf.data, leaf.grad = proxy.data, proxy.grad
    return leaf


def _blank_replica(module: nn.Module) -> nn.Module:
    replica = internals.blank_replica(module)
    drop_overrides(replica)
    return replica


def _finish_replica(original: nn.Module, replica: nn.Module, args: Any, kwargs: Any) -> None:
    twins = _pair_up(original, replica)
    tensors = [twin for twin in twins.values() if isinstance(twin, Tensor)]
    tensors += (node.value for node in walk((args, kwargs)) if is_a(node.value, Tensor))
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))

    def twin_of(member: Any) -> Any:
        if id(member) not in twins:  # what was left on the CPU stays there
            twins[id(member)] = member.to(device) if member.device.type == device.type else member
        return twins[id(member)]

    survey = Survey(original)
    modules = [node.value for node in survey.modules]
    unseen = [module for module in modules if id(module) not in twins]
    twins |= {id(module): _blank_replica(module) for module in unseen}
    for module in unseen:
        for name, member in registered_members(module):
            setattr(twins[id(module)], name, twin_of(member))
    for hidden in survey.hidden:
        twin_of(hidden.value)
    Attributes(survey, modules).copy_to_replicas(twins)
    for module in modules:
        if hook := twins[id(module)].__dict__.pop(_PENDING_HOOK, None):
            hook.remove()


def _pair_up(original: nn.Module, replica: nn.Module) -> Replacements:
    twins: Replacements = {id(original): replica}
    pending = [original]
    for module in pending:
        twin = twins[id(module)]
        members = dict(registered_members(twin))  # the replica's parameters are plain attributes
        for name, member in registered_members(module):
            if id(member) not in twins:
                twins[id(member)] = members[name] if name in members else getattr(twin, name)
                if isinstance(member, nn.Module):
                    pending.append(member)
    return twins
