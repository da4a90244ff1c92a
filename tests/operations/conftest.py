import pytest


def pytest_itemcollected(item):
    if item.name == "test_readiness_follows_the_store_and_requests_go_on_without_it":
        item.add_marker(pytest.mark.expects_fault("store"))
