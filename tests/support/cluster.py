"""A local Dask cluster of two worker processes."""

import contextlib
import os
from unittest import mock

import dask
from distributed import Client, LocalCluster

CLUSTER_CONFIG = {
    "distributed.scheduler.work-stealing": False,  # stealing transfers data
    "distributed.worker.profile.enabled": False,
    "distributed.p2p.storage.disk": False,
}


@contextlib.contextmanager
def start_cluster():
    with (
        mock.patch.dict(os.environ),  # LocalCluster sets OMP_NUM_THREADS=1 in this process
        dask.config.set(CLUSTER_CONFIG),
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client
