import time


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def task_count(client):
    """Without the records that earlier tests had left on a shared cluster."""
    keys = client.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.tasks))
    return len(keys - getattr(client, "earlier_records", set()))


def released_keys(client):
    def find(dask_scheduler):
        return {
            k for k, task in dask_scheduler.tasks.items() if task.state == "released"
        }

    return client.run_on_scheduler(find)
