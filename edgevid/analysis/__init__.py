"""Measure what a model gets right, and see why."""

from edgevid.analysis.accuracy import Accuracy
from edgevid.analysis.alignment import Alignment, align
from edgevid.analysis.evaluation import Evaluation, evaluate
from edgevid.analysis.explanation import Explanation, explain
from edgevid.analysis.recordings import Alarms, evaluate_recordings
from edgevid.analysis.report import write_plot, write_report

__all__ = [
    "Accuracy",
    "Alarms",
    "Alignment",
    "Evaluation",
    "Explanation",
    "align",
    "evaluate",
    "evaluate_recordings",
    "explain",
    "write_plot",
    "write_report",
]
