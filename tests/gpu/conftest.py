"""These tests run on a GPU in `make gpu-check`, and with `--emulated` in `make cuda-check`.

Neither may pass by skipping. `make test` leaves them out.
"""

from collections import Counter

import pytest
import report

from experiments.benchmarks import gpu_speed

outcomes, last_lines = Counter(), []


def pytest_addoption(parser):
    parser.addoption("--emulated", action="store_true", help="run the fused kernel without a GPU")


def pytest_sessionstart(session):
    if not session.config.option.emulated and (cause := report.why_not_ready()):
        last_lines.extend(report.report(f"FAILED before the first: {cause}", ["not measured"]))
        pytest.exit(cause, pytest.ExitCode.TESTS_FAILED)


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "test_ptx.py" and not config.option.emulated) or None


def needs_hardware(item):
    """The emulation has only the fused kernel. `make test` has the torch back end's checks."""
    kind = item.callspec.params.get("kind") if hasattr(item, "callspec") else None
    return item.get_closest_marker("hardware") or getattr(kind, "backend", None) == "torch"


def pytest_collection_modifyitems(config, items):
    if config.option.emulated:
        config.hook.pytest_deselected(items=list(filter(needs_hardware, items)))
        items[:] = [item for item in items if not needs_hardware(item)]


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    from emulation import Driver

    return Driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(autouse=True)
def gpu(request):
    if not request.config.option.emulated:
        yield
        return
    with request.getfixturevalue("driver").gpu():
        yield


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        outcomes[report.outcome] += 1


def pytest_collectreport(report):
    if not report.passed:
        outcomes[report.outcome] += 1


def pytest_sessionfinish(session):
    if outcomes["skipped"] and not session.exitstatus:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    counts = ", ".join(f"{count} {name}" for name, count in outcomes.items() if count) or "none ran"
    if session.config.option.emulated:
        if outcomes["skipped"]:
            last_lines.append(f"FAILED, since no test may be skipped: {counts}")
        return
    speeds = ["not measured"]
    if outcomes["passed"] and not session.exitstatus:
        print("\nMeasuring speeds, which takes a few minutes.")
        try:
            speeds = list(gpu_speed.table())
        except Exception as error:  # the report is wanted all the more
            session.exitstatus, speeds = pytest.ExitCode.TESTS_FAILED, [f"FAILED with {error!r}"]
    verdict = "FAILED" if session.exitstatus else "passed"
    last_lines.extend(report.report(f"{verdict}: {counts}", speeds))


def pytest_unconfigure():
    print(*last_lines, sep="\n", end="\n" * bool(last_lines))
