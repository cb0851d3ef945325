#!/usr/bin/env bash
# Propagate features on two nodes of four GPUs. From this folder: sbatch slurm.sh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=00:15:00
set -euo pipefail

interface=${INTERFACE:-ib0}
file=$PWD/scheduler-$SLURM_JOB_ID.json # every node must see this folder
trap 'kill $(jobs -p); rm -f "$file"' EXIT

# UCX needs a CUDA context before it starts, in the scheduler and the client too.
export DASK_DISTRIBUTED_UCXX__CREATE_CUDA_CONTEXT=True

dask scheduler --protocol ucx --interface "$interface" --scheduler-file "$file" &

# One command on each node starts a worker for each of its GPUs.
srun dask cuda worker --scheduler-file "$file" --interface "$interface" \
    --rmm-pool-size 0.7 --set-rmm-allocator-for-libs cupy --device-memory-limit 0.5 \
    --pre-import dask_distspmm &

python - "$file" $((SLURM_JOB_NUM_NODES * 4)) <<'END'
import sys

from distributed import Client
from workstation import propagate

with Client(scheduler_file=sys.argv[1]) as client:
    client.wait_for_workers(int(sys.argv[2]), timeout=300)
    propagate()
END
