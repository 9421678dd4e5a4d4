"""The deployment page's recipe for Django, as it stands there."""

import re

import pytest
from support import ROOT

pytestmark = pytest.mark.slow

SETTINGS = """
    INSTALLED_APPS, DEFAULT_AUTO_FIELD = ["shop"], "django.db.models.AutoField"
    DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}}
"""
MODELS = """
    from django.db import models
    class Order(models.Model):
        total = models.IntegerField()
"""
CLIENT = """
    os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
    import django; django.setup()
    from django.db import connection
    from shop.tasks import Order, queue, total
    with connection.schema_editor() as editor:
        editor.create_model(Order)
    def drop_connection():
        from django.db import connection
        connection.ensure_connection()
        connection.connection.close()
"""


def test_a_task_uses_a_model_even_after_its_workers_connection_was_dropped(project):
    page = (ROOT / "docs/deployment.md").read_text()
    (project.path / "shop").mkdir()
    project.write("shop/__init__.py", "")
    project.write("shop/settings.py", SETTINGS)
    project.write("shop/models.py", MODELS)
    project.write("shop/tasks.py", re.search(r"# shop/tasks.py\n(.*?)```", page, re.DOTALL)[1])
    client = project.client(CLIENT)
    client("order = Order.objects.create(total=7); queue().ready().result()")
    assert client("[f.result() for f in queue().broadcast(drop_connection)]") == [None] * 2
    assert client("queue().submit(total, order.id).result()") == 7
