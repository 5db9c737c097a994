"""The parameters of a connection to a real PostgreSQL server."""

import pytest

from blocknas.search.study_database import open_postgres_storage

pytestmark = pytest.mark.slow


def get_connection_settings(url):
    with open_postgres_storage(url).engine.connect() as connection:
        names = ("lock_timeout", "work_mem", "timezone")
        settings = [connection.exec_driver_sql(f"SHOW {name}").scalar() for name in names]
        return [connection.connection.get_dsn_parameters()["connect_timeout"], *settings]


def test_url_parameters_override_defaults_except_time_zone(postgres_url):
    assert get_connection_settings(postgres_url) == ["5", "1min", "4MB", "UTC"]
    query = "?connect_timeout=40&options=-c%20lock_timeout%3D7s%20-c%20work_mem%3D9MB%20-c%20timezone%3DCET"
    assert get_connection_settings(postgres_url + query) == ["40", "7s", "9MB", "UTC"]
