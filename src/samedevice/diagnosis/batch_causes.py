"""Causes of samples that torch's collation cannot make into a batch."""

from collections.abc import Sequence

from samedevice.data.batching.errors import Kind
from samedevice.data.batching.fields import field_name
from samedevice.data.batching.provenance import describe_samples
from samedevice.diagnosis.case import Case
from samedevice.diagnosis.cause import Cause
from samedevice.diagnosis.lines import sample_line
from samedevice.diagnosis.remedies.samples import fresh_array
from samedevice.diagnosis.wording import listed
from samedevice.faults.samples import misfit_among, odd_forms
from samedevice.findings.catalogue import Rule
from samedevice.findings.location import Location
from samedevice.findings.records import Help
from samedevice.objects.walk import walk


def misfit(case: Case) -> Cause:
    found = misfit_among(case.fault.call.args[0])
    assert found is not None
    name = field_name(found.path)
    subject = _samples(case, found.samples)
    subject = subject if name == "" else f"field {name!r} of {subject}"
    if found.kind is Kind.RAGGED:
        rule, text = Rule.RAGGED_SAMPLES, "the shape is left to each sample"
        padding = 0 if name == "" else {name: 0}
        advice = f"give them one shape, or pad with `collate_fn=samedevice.Collate(pad={padding})`"
    elif found.kind is Kind.UNSUPPORTED:
        rule, text = Rule.UNCOLLATABLE_SAMPLE, "the sample is returned here"
        advice = "convert the value to a tensor here, or give the loader a `collate_fn`"
    else:
        rule, text = Rule.UNCOLLATABLE_SAMPLE, "the sample is returned here"
        advice = "mend such samples, or skip them: `collate_fn=samedevice.Collate(skip_bad=True)`"
    headline = f"cannot collate {subject}: {found.reason}"
    return Cause(rule, _origin(case), text, Help(advice), headline=headline)


def odd_form(case: Case) -> Cause:
    forms = list(odd_forms(case.fault.call.args[0]))
    first, path, form = forms[0]
    field = next(node for node in walk(case.fault.call.args[0][first]) if node.path == path)
    subject = _samples(case, [position for position, *rest in forms if rest == [path, form]])
    subject = f"`{path}` of {subject}" if path else subject
    return Cause(
        Rule.UNCOLLATABLE_SAMPLE,
        _origin(case),
        "the sample is returned here",
        Help(
            "return a fresh array, as `np.array(x, dtype=np.float32)` makes, or give the loader"
            " `collate_fn=samedevice.collate`"
        ),
        headline=f"cannot collate {subject}: it is {form}",
        remedies=fresh_array(_origin(case), field),
    )


def _samples(case: Case, positions: Sequence[int]) -> str:
    fetch = case.scene.fetch
    # A collate function in between may have dropped or sorted samples.
    if fetch and fetch.indices and fetch.samples is case.fault.call.args[0]:
        return describe_samples(fetch.dataset, [fetch.indices[p] for p in positions])
    return f"batch position{'s' * (len(positions) > 1)} {listed(list(positions))}"


def _origin(case: Case) -> Location:
    fetch = case.scene.fetch
    return (sample_line(fetch.dataset) if fetch else None) or case.scene.site
