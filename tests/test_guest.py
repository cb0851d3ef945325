"""Other people's clients, workers and arrays behave as if the package weren't there."""

import subprocess
import sys

import pytest

PRODUCT = """
def product():
    import numpy, scipy.sparse, dask_distspmm as dsp
    A = dsp.from_scipy(scipy.sparse.eye_array(6), chunks=3)
    assert (A @ numpy.arange(6.0)).compute().tolist() == list(range(6))
"""
CLIENT = """
    from distributed import Client
    client = Client(n_workers=1, threads_per_worker=1, dashboard_address=None, **{})
"""


def run(folder, program):
    """In a new process, which has yet to import the package."""
    script = folder / "program.py"
    script.write_text(f"{PRODUCT}\nif __name__ == '__main__':{program}")
    subprocess.run([sys.executable, script], check=True, timeout=120)


@pytest.mark.parametrize("processes", [False, True])
def test_the_import_may_follow_the_client(tmp_path, processes):
    program = """
    sent, client.sync = client.sync, None
    import dask_distspmm
    client.sync = sent
    product()
    client.close()
    """
    run(tmp_path, CLIENT.format({"processes": processes}) + program)


def test_a_worker_that_has_a_client_imports_by_unpickling(tmp_path):
    program = """
    def connect(address):
        import builtins
        builtins.client = Client(address)
    client.submit(connect, client.scheduler.address).result()
    product()
    client.close()
    """
    run(tmp_path, CLIENT.format({}) + program)
