"""The command that checks a machine or a cluster."""

from argparse import Namespace

from reg.doctor.checks import examine
from reg.errors import JobError
from reg.runtime.placement import Placement
from reg.runtime.storage import Location

_WORKERS = 2


def doctor(args: Namespace) -> None:
    out = Location.of(args.out)
    with Placement(args.executor, args.address).open(input_bytes=0) as executor:
        findings = list(examine(executor, out, _WORKERS))
    width = max(len(finding.check) for finding in findings)
    for check, is_ok, detail in findings:
        print(f"{'ok' if is_ok else 'FAILED':<6}  {check:<{width}}  {detail}")
    if failed := sum(not finding.is_ok for finding in findings):
        raise JobError(f"{failed} of {len(findings)} checks failed")
