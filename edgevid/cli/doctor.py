from edgevid.cli import console
from edgevid.cli.options import Json


def doctor(as_json: Json = False) -> None:
    """Say what is installed, what is missing, and the command that fixes it."""
    from edgevid.cli.doctor_base import findings

    for finding in findings():
        if as_json:
            console.emit(finding._asdict())
            continue
        console.say(f"{finding.status:<8} {finding.name:<14} {finding.found}")
        if finding.fix:
            console.say(f"{'':<23} fix: {finding.fix}")
