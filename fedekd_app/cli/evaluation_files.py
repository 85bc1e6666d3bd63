"""The files of `fedekd evaluate`."""

from pathlib import Path

from fedekd_app import __version__
from fedekd_app.evaluation.findings import calls_on, findings
from fedekd_app.evaluation.metrics import METRICS
from fedekd_app.inference.external_validation import Evaluated
from fedekd_app.reporting.pages.evaluation_report import FORMAT_VERSION, write_evaluation_report
from fedekd_app.reporting.run_result import Json
from fedekd_app.site.configured.record import write_samples
from fedekd_app.storage.files import write_json


def write_evaluation(out: Path, evaluated: Evaluated, warnings: list[str]) -> Json:
    model, test = evaluated.model, evaluated.scored
    task, key = model.task, METRICS[model.task.metric].key
    calls = calls_on(test, None, task, model.point)
    found = findings(task, test, calls, model.point)
    result = {
        "format_version": FORMAT_VERSION,
        "status": "completed",
        "evaluated": evaluated.name,
        "fedekd": __version__,
        "site": model.card["site"],
        "method": model.card["method"],
        "metric": task.metric,
        "score": found["scores"]["final"][key],
        "score_at_its_site": model.card["scores"].get("final", {}).get(key),
        "n_test": len(test),
        "n_outside": int(evaluated.outside.sum()),
        "warnings": warnings,
        "classes": task.classes,
        **found,
    }
    write_samples(out / "test.csv", task, test, calls["final"])
    write_json(out / "result.json", result)
    write_evaluation_report(out)
    return result
