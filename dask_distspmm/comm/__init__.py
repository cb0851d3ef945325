"""How rows get from one worker to another.

A lazy product asks for its rows: see `pull` and `calls`. In a loop all ranks run
together, and an `Exchange` sends the rows unasked, through a `Communicator`.
"""
