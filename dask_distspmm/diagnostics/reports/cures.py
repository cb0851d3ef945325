"""Every cure that a report can name. `benchmarks/cures.py` follows each of them."""

#: By the word that is a report's ``cure``.
CURES = {
    "again": "a worker does that once, so the next run will be quicker",
    "prepare": "if {operand} is used again, dsp.prepare({operand}) does that only once",
    "balance": "dsp.prepare({operand}) shares A out evenly",
    "persist": "if an input is used again, persist it, so that it is made only once",
    "memory": "give the workers more memory, or raise distspmm.memory if you have set it",
    "place": "if B is used again, dsp.place(B, A) puts its rows where they are needed",
    "reorder": "A's rows are in no useful order, so dsp.reorder(A) would move fewer",
    "chunks": "use fewer, larger chunks",
    "together": "build all hops before computing any, so that they can run as one loop",
    "spmd": (
        "under dsp.spmd a hop takes no task, and dsp.plan of the result says why these "
        "did not run as one loop"
    ),
    "solver": "dsp.cg, dsp.eigsh and dsp.spmd keep the vectors on the workers",
    "row_cost": "a larger row_cost= gives it fewer",
    "elsewhere": "run those at another time, or on other workers",
    "one_worker": "a single worker would do so little work sooner",
    "cores": "workers on more cores would share that work",
}
