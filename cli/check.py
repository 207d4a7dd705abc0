"""Read everything, and report what would stop or spoil a run. The status is 1 if there are errors."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np

from ..pipeline.findings import Examiner, Finding, in_options
from .printing import print_json, printable
from .tools import datasets_of, parse, tool_parser


def run(command: str, arguments: list[str]) -> int:
    options, module = parse(tool_parser(command, __doc__), arguments)
    reports = {name: _report(dataset) for name, dataset in datasets_of(module).items()}
    if "" not in reports and not any(report["errors"] for report in reports.values()):
        for finding in in_options(module.feed.check_shapes):
            reports[""] = _summary([finding], {}, [])
    if options.json:
        print_json(reports)
    else:
        for name, report in reports.items():
            _print(name, report)
    return int(any(report["errors"] for report in reports.values()))


def _report(module: Any) -> dict[str, Any]:
    examiner = Examiner(module.feed)
    findings = list(examiner.all_findings())
    return _summary(findings, *examiner.ways_round(findings))


def _summary(
    findings: list[Finding], options: dict[str, Any], excluded: list[str]
) -> dict[str, Any]:
    errors = [finding for finding in findings if finding.severity == "error"]
    return {
        "errors": len(errors),
        "warnings": len(findings) - len(errors),
        "findings": list(map(asdict, findings)),
        "exclude": excluded,
        "options": options,
    }


def _print(name: str, report: dict[str, Any]) -> None:
    groups: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for finding in report["findings"]:
        groups.setdefault(
            (finding["severity"], finding["kind"], finding["feature"] or ""), []
        ).append(finding)
    for (severity, kind, feature), findings in sorted(groups.items()):
        print(printable(f"{severity}: {kind} {feature}".strip()))
        first, *others = findings
        print(printable(f"  {_place(first)}{': ' * bool(first['episode'])}{first['message']}"))
        if others:
            print(printable(f"  and {len(others)} more: {', '.join(map(_place, others))}"))
    print(printable(f"{name} {report['errors']} errors, {report['warnings']} warnings.".strip()))
    if report["options"]:
        print("Most episodes have an error. To train without the arrays at fault:")
        for option, value in report["options"].items():
            print(f"{option}: {json.dumps(value)}")
    if report["exclude"]:
        print(f"To train without those episodes:\nexclude: {json.dumps(report['exclude'])}")


def _place(finding: dict[str, Any]) -> str:
    steps = np.array(finding["steps"], int)
    runs = np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1) if len(steps) else []
    spans = " ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return (finding["episode"] or "") + f" (steps {spans})" * bool(spans)
