"""Django, whose set-up and test database a task has only under `mp_context`."""

import sqlite3
import sys
from contextlib import closing

import pytest
from support import run_script

pytest.importorskip("django")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

SETTINGS = """
SECRET_KEY, INSTALLED_APPS = "test", ["library"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "real.db", "TEST": %r}}
"""
MODELS = """
from django.db import models

class Book(models.Model):
    title = models.TextField()
"""
TASKS = """
from django.conf import settings
from .models import Book

def add(title):
    Book.objects.create(title=title)
    return Book.objects.count(), settings.EMAIL_BACKEND
"""
TESTS = """
import callq, django
from django.db import connection
from django.test import TransactionTestCase
from . import tasks
from .models import Book

class Adding(TransactionTestCase):
    def test(self):
        Book.objects.create(title="by the test")
        with callq.TaskQueue(1, "fork", django.setup) as q:
            count, mail = q.submit(tasks.add, "by a task").result()
            assert q.submit(lambda: Book.objects.count()).result() == count == 2
        assert "locmem" in mail
        assert Book.objects.count() == (1 if connection.is_in_memory_db() else 2)
"""
ENV = {"DJANGO_SETTINGS_MODULE": "site_settings"}


def write_project(folder, test_database):
    (app := folder / "library").mkdir()
    (folder / "site_settings.py").write_text(SETTINGS % test_database)
    for name, source in {"__init__": "", "models": MODELS, "tasks": TASKS, "tests": TESTS}.items():
        (app / f"{name}.py").write_text(source)
    with closing(sqlite3.connect(folder / "real.db")) as real:
        real.execute("create table library_book (id integer primary key, title text)")


@pytest.mark.parametrize("test_database", [{"NAME": "test.db"}, {}], ids=["file", "memory"])
def test_a_fork_writes_to_the_test_database(tmp_path, test_database):
    write_project(tmp_path, test_database)
    source = """
        from django.core.management import execute_from_command_line
        execute_from_command_line(["manage.py", "test", "library"])
    """
    assert "Ran 1 test" in run_script(tmp_path, source, env=ENV).stderr
    with closing(sqlite3.connect(tmp_path / "real.db")) as real:
        assert real.execute("select * from library_book").fetchall() == []


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_scripts_set_up_and_models_hold(tmp_path, method):
    write_project(tmp_path, {})
    source = f"""
        import callq, django
        django.setup()
        from library.models import Book

        class Novel(Book):
            class Meta:
                app_label, proxy = "library", True

        def add(novel):
            novel.save()
            return Book._meta.label, Novel.objects.get()

        if __name__ == "__main__":
            with callq.TaskQueue(1, {method!r}) as q:
                label, saved = q.submit(add, Novel(title="Emma")).result()
            assert (label, type(saved), saved.title) == ("library.Book", Novel, "Emma")
    """
    run_script(tmp_path, source, env=ENV)
