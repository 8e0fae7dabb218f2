import pytest


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "online.csv"
        path.write_bytes(text.encode())
        return path

    return save
