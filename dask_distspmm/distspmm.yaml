distspmm:
  # Whether da.matmul, @, da.dot and da.tensordot take over sparse products.
  rewrite: true
  # Whether B's chunks (tiles) stay put ("keep"), or move to where they are needed ("hsdma").
  placement: auto
  # What travels between workers: whole tiles ("coarse") or needed rows ("fine").
  granularity: auto
  # Whether rows go straight to each worker (1), or once to each node and then on (2).
  stages: auto
  # What travels: "rows" of B, partial "sums" of the result, or the smallest mix of "both".
  move: auto
  # Whether float32 crosses between nodes "exact", or rounded to "bfloat16".
  wire: exact
  # How many passes are made over each block of A. Each uses the rows that have arrived.
  steps: auto
  # Whether products that feed each other, and the steps between them, run as one loop.
  fuse: auto
  # Into how many groups the nodes are divided, each with a copy of A and some of B's columns.
  copies: auto
  # Whether a loop works on A's rows as they are ("keep"), or renumbered by "metis".
  order: auto
  # The most memory for each worker, such as "8GiB". On "auto" it is the worker's own
  # limit, or without a cluster half of the machine's memory, or all of its GPU's.
  memory: auto
  # Whether workers on one host read each other's rows in shared memory, or on GPUs
  # through CUDA IPC.
  shared-memory: true
  # Whether a long spmd call or solve shows its progress on standard error.
  progress: true
  # Which workers share a node. By default, the workers on one host do.
  topology: null
  # What multiplies on a GPU: our own kernel ("distspmm"), "cusparse" or "cupy".
  gpu-kernel: distspmm
