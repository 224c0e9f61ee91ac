"""Load a model without stopping at its faults, and put it through every check."""

from typing import Literal

from graphopt.analysis.check.devices import device_findings, release_findings
from graphopt.analysis.check.findings import error
from graphopt.analysis.check.float16 import float16_findings
from graphopt.analysis.check.graph import graph_findings
from graphopt.analysis.check.llm import engine_findings
from graphopt.analysis.check.report import CheckReport, Finding
from graphopt.analysis.check.storage import (
    llm_findings,
    placement_findings,
    shared_file_findings,
    stored_record_findings,
)
from graphopt.analysis.check.weights import weight_findings
from graphopt.compat.releases import oldest_runtime
from graphopt.errors import GraphoptError, WeightFileError
from graphopt.external.weight_files import mnn_source_of
from graphopt.files.load import Loader, LoadOptions
from graphopt.mnn.document import Document
from graphopt.mnn.records import Record, external_of
from graphopt.mnn.version import Release
from graphopt.options import PathOrBytes
from graphopt.wire.flatbuf.table import Table


class _TolerantLoader(Loader):
    def __init__(self, options: LoadOptions) -> None:
        super().__init__(options)
        self.findings: list[Finding] = []
        self.externals: dict[Table, list[int]] = {}  # of the records in the default weight file
        self.weights_failed = False

    def on_fault(self, fault: GraphoptError) -> None:
        # Each record in a short file is out of range; the first says enough.
        if not isinstance(fault, WeightFileError):
            self.findings.append(error("structure", str(fault)))
        elif not self.weights_failed:
            self.findings.append(error("weight-file", str(fault)))
            self.weights_failed = True

    def before_binding(self, record: Record) -> None:
        self.findings += stored_record_findings(record)
        if record.op.externalPath is None:
            self.externals[record.table] = external_of(record.table) or []


def check_model(source: PathOrBytes | Document, min_runtime: Release | None, options: LoadOptions) -> CheckReport:
    loader = _TolerantLoader(options)
    if isinstance(source, Document):
        loader.judge_structure(source.net)
    document = source if isinstance(source, Document) else loader.load(source)
    try:
        for file in document.source.weight_files:
            file.check_digest()
    except WeightFileError as fault:
        loader.on_fault(fault)
    findings = [*loader.findings, *graph_findings(document), *release_findings(document, min_runtime)]
    if not loader.weights_failed:
        findings += [
            *placement_findings(document),
            *shared_file_findings(document),
            *weight_findings(document),
            *llm_findings(document, loader.externals),
        ]

    if all(finding.severity != "error" or finding.code == "min-runtime" for finding in findings):
        findings += [*device_findings(document), *float16_findings(document)]  # these take the model to be sound
        findings += engine_findings(document)
    fingerprint: Literal["matches", "differs", "none", "unchecked"] = "none"
    if options.ignore_fingerprint:
        fingerprint = "unchecked"
    elif mnn_source_of(document).fingerprint and any(document.external.values()):
        fingerprint = "differs" if loader.weights_failed else "matches"
    findings = sorted(dict.fromkeys(findings), key=lambda finding: finding.severity)
    is_sound = all(finding.severity != "error" for finding in findings)
    return CheckReport(document.name, is_sound, fingerprint, findings, *oldest_runtime(document))
