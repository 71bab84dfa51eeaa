import gc
import sys

from sgnstats.capture.isolation.code import is_users_file
from sgnstats.capture.trace import internals


def test_a_library_that_pip_has_put_beside_the_users_script_is_not_the_users(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "library-1.0.dist-info").mkdir()
    listed = "library/deep/a.py,sha256=x,1\nsingle.py,sha256=y,2\n"
    (tmp_path / "library-1.0.dist-info/RECORD").write_text(listed)
    names = ["library/deep/a.py", "single.py", "train.py", "project/library/a.py"]
    assert [is_users_file(str(tmp_path / name)) for name in names] == [False, False, True, True]


def test_no_garbage_is_collected_while_the_threads_are_listed(monkeypatch):
    """In Python 3.11 that can hang the process."""
    monkeypatch.setattr(sys, "_current_frames", lambda: {0: gc.isenabled()})
    assert internals.thread_frames() == {0: False}
    assert gc.isenabled()
