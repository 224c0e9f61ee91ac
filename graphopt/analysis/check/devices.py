"""What is right on MNN 3.6.1's x86 CPU, but not on some other core, back end or release. compat/ has the table."""

from collections import defaultdict
from collections.abc import Iterator

from graphopt.analysis.check.findings import error, warning
from graphopt.analysis.check.int8 import int8_findings
from graphopt.analysis.check.report import Finding
from graphopt.compat.detectors import sites_of
from graphopt.compat.devices import OPEN_BUGS, bugs_in
from graphopt.compat.fallbacks import fallback_warnings
from graphopt.compat.releases import Use, uses
from graphopt.inference.data_flow import ops_on_data
from graphopt.mnn.document import Document
from graphopt.mnn.version import DEFAULT_MIN_RUNTIME, Release
from graphopt.text import some


def device_findings(document: Document) -> Iterator[Finding]:
    sites = sites_of(document.net)
    for bug, message in bugs_in(sites, OPEN_BUGS):
        yield warning(bug.code, message)
    for site in sites:
        yield from int8_findings(site)
    for message in fallback_warnings(op for site in sites for op in ops_on_data(site.scope.ops)):
        yield warning("fallback", message)


def release_findings(document: Document, min_runtime: Release | None) -> Iterator[Finding]:
    """What `min_runtime` gets wrong is an error. Without one, a model that needs a recent release gets one warning."""
    newer: defaultdict[str, list[Use]] = defaultdict(list)
    for use in uses(document):
        if use.bug.first > (min_runtime or DEFAULT_MIN_RUNTIME):
            newer[use.bug.what].append(use)
    newest_first = sorted(newer.values(), key=lambda found: found[0].bug.first, reverse=True)
    for found in newest_first if min_runtime else newest_first[:1]:
        bug, places = found[0].bug, some((use.place for use in found), 1)
        message = f"MNN {found[0].release} is needed for {bug.what}; an older release {bug.effect}: {places}"
        yield (error if min_runtime else warning)(bug.code, message)
