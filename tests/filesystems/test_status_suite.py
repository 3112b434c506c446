import pytest

from filesystems.testing import StatusSuite
from tests.support.stores import FRONTS, LIMITED_SFTP, READ_ONLY, WRITABLE, on, one_server_each


@on(*WRITABLE, *FRONTS, *LIMITED_SFTP, *READ_ONLY)
@one_server_each
class TestEveryStore(StatusSuite):
    @pytest.fixture
    def root(self, store):
        self.store = store
        return store.root

    def fill(self, root, files):
        self.store.fill(files)
