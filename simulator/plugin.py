"""``pytest -p simulator.plugin tests/gpu``: the GPU tests on the simulator. Where it cannot run, they skip."""

import pytest

import simulator

unavailable = ""
try:
    simulator.start()
except simulator.Unavailable as reason:
    unavailable = str(reason)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--fail-if-all-skip", action="store_true", help="fail unless at least one test passed")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items if unavailable else ():
        item.add_marker(pytest.mark.skipif(True, reason=unavailable), append=False)


def pytest_sessionfinish(session: pytest.Session) -> None:
    reporter = session.config.pluginmanager.getplugin("terminalreporter")
    if session.config.getoption("fail_if_all_skip") and reporter and not reporter.stats.get("passed"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
