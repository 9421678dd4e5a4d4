"""A classmethod of an importable class goes by name, and so uses its module's own globals."""

from support import run_script

MODULE = """
import functools, sqlite3

DB, RATE = sqlite3.connect(":memory:"), 1

class Repo:
    @classmethod
    def find(cls):
        return cls.__name__, DB.execute("select 2").fetchone()[0] * RATE

    @classmethod
    @functools.cache
    def cached(cls):
        return cls.find()

    class Inner:
        @classmethod
        def find(cls):
            return Repo.find()

class Override(Repo):
    @classmethod
    def find(cls):
        return "overridden"
"""


def test_every_way_to_reach_a_classmethod_gives_what_a_direct_call_does(tmp_path):
    (tmp_path / "repo.py").write_text(MODULE)
    source = """
        import callq, repo
        from repo import Override, Repo

        class Ours(Repo): ...

        repo.RATE, alias = 5, Repo.find
        inherited, through_alias = super(Override, Override).find, lambda: alias()
        with callq.TaskQueue(1) as q:
            for fn in Repo.find, Repo.cached, Repo.Inner.find, Ours.find, inherited, through_alias:
                assert q.submit(fn).result() == fn(), fn
            assert q.submit(lambda: Repo.find).result() == Repo.find
    """
    run_script(tmp_path, source)
