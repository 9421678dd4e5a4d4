"""The joblib backend, which must do what loky does."""

import os
import time

import numpy as np
import pytest
from support import run_script

joblib = pytest.importorskip("joblib")

from callq.joblib import CallqBackend  # noqa: E402


@pytest.mark.slow
def test_grid_search_through_joblib_gives_the_same_scores(tmp_path):
    pytest.importorskip("sklearn")
    run_script(
        tmp_path,
        """
        import callq, callq.joblib, joblib
        from sklearn import datasets, model_selection, svm
        def scores():
            search = model_selection.GridSearchCV(svm.SVC(), {"C": [0.01, 0.1, 1]}, n_jobs=2)
            search.fit(*datasets.load_iris(return_X_y=True))
            return list(search.cv_results_["mean_test_score"])
        with joblib.parallel_config(backend="sequential"):
            expected = scores()
        with joblib.parallel_config(backend="callq"):
            assert scores() == expected
            where = joblib.delayed(lambda: callq.current().worker)
            assert set(joblib.Parallel(2)(where() for _ in range(8))) <= {0, 1}
        with callq.TaskQueue(1) as q, joblib.parallel_config(backend="callq", queue=q):
            assert joblib.Parallel()([where()]) == [0]
            try:
                joblib.Parallel()([joblib.delayed(divmod)(1, 0)])
            except ZeroDivisionError:
                assert q.status().workers[0].finished == 2
            else:
                raise AssertionError
        """,
    )


def test_joblibs_workers_leave_with_the_block(tmp_path):
    source = """
        import callq.joblib, callq.testing.tasks, gc, joblib, os, psutil
        gc.disable()
        with joblib.parallel_config(backend="callq"):
            [pid] = joblib.Parallel(2)([joblib.delayed(os.getpid)()])
        callq.testing.tasks.eventually(lambda: not psutil.pid_exists(pid))
    """
    run_script(tmp_path, source)


def test_joblib_waits_for_room_and_hears_of_a_shutdown(make):
    def calls():
        yield from map(joblib.delayed(abs), range(6))
        q.shutdown(wait=False)
        yield from map(joblib.delayed(abs), range(6))

    q = make(max_pending=1)
    parallel = joblib.Parallel(backend=CallqBackend(q), batch_size=1, pre_dispatch=2, timeout=30)
    assert parallel(map(joblib.delayed(abs), range(20))) == list(range(20))
    with pytest.raises(RuntimeError, match="after shutdown"):
        parallel(calls())


AS_LOKY = {
    "memmaps": """
        out = np.memmap("out.bin", "i8", "w+", shape=(4, 3))
        def fill(view, value):
            view[:] = value
            return type(view).__name__ if view.flags.forc else None
        views = out[0], out[1, ::2], np.asarray(out)[2]
        show(Parallel(2)(delayed(fill)(view, n + 1) for n, view in enumerate(views)))
        show(Parallel(2)([delayed(lambda: fill(out[3], 9))()]), out.tolist())
        [back] = Parallel(2)([delayed(lambda a: a[1])(out)])
        back[1] = 7
        show(type(back).__name__, os.path.basename(back.filename), out[1].tolist())
        frozen = np.memmap("out.bin", "i8", "r", offset=24)
        show(Parallel(2)([delayed(lambda a: (a.flags.writeable, a.tolist()))(frozen)]))
    """,
    "large arrays": """
        big = np.asfortranarray(np.arange(300_000.0).reshape(3, -1))
        def look(a):
            where = os.path.abspath("scratch") in str(getattr(a, "filename", ""))
            return type(a).__name__, a.flags.writeable, float(a[1, 1]), where
        for options in ({}, {"max_nbytes": None}, {"max_nbytes": "5M"}, {"mmap_mode": "r+"}):
            show(Parallel(2, temp_folder="scratch", **options)([delayed(look)(big)]))
        [back] = Parallel(2)([delayed(lambda a: a[1:])(big)])
        show(type(back).__name__, float(back.sum()))
    """,
    "initializer": """
        def init(value): os.environ["READY"] = value
        for value in "ab":
            parallel = Parallel(2, initializer=init, initargs=(value,))
            show(parallel(delayed(os.getenv)("READY") for _ in range(4)))
    """,
    "inner threads": """
        with parallel_config(BACKEND, inner_max_num_threads=3):
            show(Parallel(2)(delayed(os.getenv)(f"{x}_NUM_THREADS") for x in ("OMP", "MKL")))
    """,
    "timeouts": """
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            show(Parallel(1, timeout=1)([delayed(os.getpid)()]) == [os.getpid()])
        show([str(each.message) for each in caught])
        try:
            Parallel(2, timeout=0.2)([delayed(time.sleep)(60)])
        except multiprocessing.TimeoutError:
            show("timed out")
    """,
    "generators and reuse": """
        show(list(Parallel(2, return_as="generator")(delayed(abs)(-n) for n in range(5))))
        with Parallel(2, return_as="generator_unordered") as parallel:
            show([sorted(parallel(delayed(abs)(-n) for n in range(k))) for k in (2, 3)])
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("case", AS_LOKY)
def test_it_gives_what_loky_gives(tmp_path, case):
    start = """
        import callq.joblib, multiprocessing, numpy as np, os, time, warnings
        from joblib import Parallel, delayed, parallel_config
        BACKEND, show = os.environ["BACKEND"], print
        parallel_config(BACKEND)"""
    ours, lokys = (
        run_script(tmp_path, start + AS_LOKY[case], env={"BACKEND": name}).stdout
        for name in ("callq", "loky")
    )
    assert ours == lokys != ""


def test_a_large_array_is_saved_once_until_it_is_edited_and_then_removed(tmp_path):
    array = np.zeros(300_000)
    look = joblib.delayed(lambda a: (a.filename, a[0]))
    with joblib.Parallel(2, backend="callq", temp_folder=str(tmp_path), batch_size=1) as parallel:
        before = set(parallel(look(array) for _ in range(4)))
        array[0] = 1
        [(_, after)] = parallel([look(array)])
    assert (len(before), after, os.listdir(tmp_path)) == (1, 1, [])


@pytest.mark.slow
def test_a_given_queue_takes_an_initializer_but_no_thread_limit(make):
    q, setup = make(), {"initializer": os.environ.__setitem__, "initargs": ("READY", "yes")}
    with joblib.parallel_config(backend="callq", queue=q, **setup):
        assert joblib.Parallel()([joblib.delayed(os.getenv)("READY")]) == ["yes"]
    config = joblib.parallel_config(backend="callq", queue=q, inner_max_num_threads=1)
    with config, pytest.raises(ValueError, match="OMP_NUM_THREADS"):
        joblib.Parallel()([joblib.delayed(time.time)()])
